"""With the patches off, `verify --url` finds the faults of the table's left side."""

import pytest

from ascend_patches.remote.catalogue import PROBES
from tests.e2e import results as stored
from tests.e2e.remote.servers import Checked, having

pytestmark = pytest.mark.matrix
