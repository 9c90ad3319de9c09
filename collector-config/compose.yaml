# The Collector and Jaeger in Docker. This file is only validated (`docker compose config`): it has
# not been run on a Docker engine. The configs that it mounts are run by the integration tests.
#   mkdir -p spans && SPANS_OWNER="$(id -u):$(id -g)" docker compose up
services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/collector.yaml]
    user: ${SPANS_OWNER:-1000:1000}  # the image's own user could not write to ./spans
    environment:
      # Every interface of the container; the host publishes them on 127.0.0.1 only.
      COLLECTOR_OTLP_GRPC: 0.0.0.0:4317
      COLLECTOR_OTLP_HTTP: 0.0.0.0:4318
      JAEGER_OTLP_GRPC: jaeger:14317
      SPANS_FILE: /spans/spans.jsonl
    volumes:
      - ./${COLLECTOR_CONFIG:-collector.yaml}:/etc/collector.yaml:ro
      - ./spans:/spans
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger.yaml]
    environment:
      JAEGER_OTLP_GRPC: 0.0.0.0:14317
      JAEGER_QUERY_HTTP: 0.0.0.0:16686
    volumes:
      - ./jaeger.yaml:/etc/jaeger.yaml:ro
    ports:
      - 127.0.0.1:16686:16686
