# docker build -t plantjax .                            for the CPU
# docker build -t plantjax --build-arg EXTRA=cuda13 .   for NVIDIA GPUs (or cuda12)
# docker run --rm --user "$(id -u):$(id -g)" -v "$PWD:/data" plantjax demo
FROM python:3.14-slim

RUN useradd --uid 1000 --create-home plantjax && install -d -o plantjax /data

# The dependencies come first, through an empty package, so that a change of code keeps their layer.
ARG EXTRA=""
WORKDIR /opt/plantjax
COPY pyproject.toml constraints.txt ./
RUN mkdir plantjax configs && touch README.md LICENSE plantjax/__init__.py \
    && pip install --no-cache-dir -c constraints.txt ".${EXTRA:+[$EXTRA]}"

COPY . .
RUN pip install --no-cache-dir --no-deps --force-reinstall .

# Caches must be writable whichever user the container is run as, and even if its home is not.
ENV XDG_CACHE_HOME=/tmp/cache MPLCONFIGDIR=/tmp/matplotlib
USER 1000
WORKDIR /data
ENTRYPOINT ["plantjax"]
CMD ["--help"]
