# From the repository's root: docker build -f examples/docker/Dockerfile -t proxy .
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/proxy \
    && /opt/proxy/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[redis,tiktoken,uvicorn]" mcp-server-time

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home proxyd
COPY --from=build /opt/proxy /opt/proxy
ENV PATH=/opt/proxy/bin:$PATH
USER 10001
WORKDIR /home/proxyd
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["proxy"]
CMD ["--config", "/etc/proxy/proxy.toml"]
