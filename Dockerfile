# PyPI's torch for Linux brings its own CUDA libraries, so one image serves GPU and CPU:
#   docker build -t marginal-abuse .
#   docker run --rm --gpus all --shm-size 1g -v "$PWD:/work" --user "$(id -u)" marginal-abuse demo
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY marginal_abuse marginal_abuse
COPY configs configs
RUN pip install -c constraints.txt ".[onnx]" \
    && useradd --uid 1000 --create-home app \
    && install -d -o app /work

# Downloads and caches go to the mounted folder, so they last and any user id can write them.
ENV HOME=/work USER=app
USER 1000
WORKDIR /work
ENTRYPOINT ["marginal-abuse"]
CMD ["--help"]
