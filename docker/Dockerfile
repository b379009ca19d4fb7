FROM python:3.14-slim AS build
# Extras in brackets, such as [cuda] or [cuda,heic].
ARG EXTRAS=""
COPY . /src
RUN python -m venv /opt/oodguard \
 && /opt/oodguard/bin/pip install --no-cache-dir -c /src/constraints.txt "/src${EXTRAS}"

FROM python:3.14-slim
RUN useradd --uid 10001 --no-create-home oodguard \
 && install -d -o oodguard -m 700 /state
COPY --from=build /opt/oodguard /opt/oodguard
ENV PATH=/opt/oodguard/bin:$PATH \
    ORT_DISABLE_TELEMETRY=1 \
    OODGUARD_HOST=0.0.0.0 \
    OODGUARD_STATE=/state
USER 10001
WORKDIR /app
VOLUME /state
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('OODGUARD_PORT', 8000))); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
CMD ["oodguard", "serve"]
