import re
import runpy
from pathlib import Path

from ascend_patches.core.registry import loader

ROOT = Path(__file__).parents[2]


def test_the_list_of_patches_is_that_of_the_registry():
    page = runpy.run_path(str(ROOT / "scripts" / "patch_list.py"))["page"]()
    assert page == (ROOT / "docs" / "patches.md").read_text(), "run: python scripts/patch_list.py"
    assert all(page.count(f"| `{patch.id}` |") == 2 for patch in loader.load())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_between_the_docs_leads_somewhere():
    for page in (*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {file}#{anchor}"


def test_the_guides_example_registry_loads(tmp_path):
    guide = (ROOT / "docs" / "adding-a-patch.md").read_text()
    path = tmp_path / "site.yaml"
    path.write_text(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    assert [patch.id for patch in loader.read(path)] == ["site_min_temperature"]
