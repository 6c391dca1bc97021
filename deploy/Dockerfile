# From the repository's root: docker build -f deploy/Dockerfile --build-arg BASE=IMAGE .
ARG BASE
FROM ${BASE}
COPY setup.cfg pyproject.toml README.md /tmp/ascend_patches/
COPY ascend_patches /tmp/ascend_patches/ascend_patches
RUN pip install --no-cache-dir /tmp/ascend_patches && rm -r /tmp/ascend_patches
