# From the repository's root: docker build -f deploy/Dockerfile -t headrace .
# Add an app to it as deploy/app/Dockerfile does.
FROM python:3.11-slim AS build
# "[otel]" adds OpenTelemetry, "[flows]" runs tenants' flows, and "[otel,flows]" does both.
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY consumers consumers
RUN python -m venv /opt/headrace \
    && /opt/headrace/bin/pip install --no-cache-dir --constraint requirements.txt ".${EXTRAS}" dumb-init==1.2.5.post1

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp headrace
COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 HEADRACE_APP=app:app
WORKDIR /app
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 9464 8080
# A container's first process must collect orphans, and ignores a SIGTERM that comes before it has a handler.
ENTRYPOINT ["dumb-init", "--single-child", "--", "headrace"]
CMD ["worker"]
