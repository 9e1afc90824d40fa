# PyPI's torch for Linux brings its own CUDA libraries, so one image serves GPU and CPU:
#   docker build -t marginal-abuse .
#   docker run --rm --gpus all --shm-size 1g -v "$PWD:/work" --user "$(id -u)" marginal-abuse demo
#   docker run --rm -p 127.0.0.1:8000:8000 -v "$PWD:/work" marginal-abuse \
#       serve bundle --host 0.0.0.0 --no_key
# That torch needs NVIDIA driver 580 and a card newer than the V100. For older ones, build with
#   --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
FROM python:3.11-slim-bookworm
ARG TORCH_INDEX

# torch.compile builds its kernels with these.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY marginal_abuse marginal_abuse
COPY configs configs
RUN pip install -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install -c constraints.txt ".[onnx,serve]" \
    && useradd --uid 1000 --create-home app \
    && install -d -o app /work

# Downloads and caches go to the mounted folder, so they last and any user id can write them.
ENV HOME=/work USER=app
USER 1000
WORKDIR /work
EXPOSE 8000
ENTRYPOINT ["marginal-abuse"]
CMD ["--help"]
