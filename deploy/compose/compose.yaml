# Standalone mode, on one machine: docker compose -f deploy/compose/compose.yaml up -d
# Kafka and MongoDB have no passwords here, so every port is published on loopback only.
name: headrace

x-headrace: &headrace
  image: headrace
  pull_policy: never
  environment:
    HEADRACE_APP: ${HEADRACE_APP:-app:app}
    HEADRACE_CONFIG: /etc/headrace/standalone.yaml
    HEADRACE_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    HEADRACE_MONGO__URI: mongodb://mongo:27017/?replicaSet=headrace
    # Where browsers and third parties reach `serve`, for streams and hooks, and the pages that may read streams.
    HEADRACE_PUBLIC_URL: ${HEADRACE_PUBLIC_URL:-http://127.0.0.1:8080}
    HEADRACE_ALLOWED_ORIGINS: ${HEADRACE_ALLOWED_ORIGINS:-}
  volumes:
    - ${APP_DIR:-../app}:/app:ro
    # The directory, because `headrace scale` replaces the file.
    - ../../config:/etc/headrace:ro
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  # drain_seconds, and the 12 s that handing back may take.
  stop_grace_period: 45s
  depends_on:
    kafka: {condition: service_healthy}
    mongo: {condition: service_healthy}
  healthcheck: &healthcheck
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz', timeout=4)"]
    interval: 15s
    timeout: 10s
    start_period: 60s

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:19092"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  mongo:
    image: mongo:8.3.7
    command: [--replSet, headrace, --bind_ip_all]
    environment:
      # The image sets 0, with which mongod refuses to start on Linux 6.19 or later (SERVER-121912).
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongo:/data/db"]
    restart: unless-stopped
    healthcheck:
      # The first check also forms the replica set.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - >-
          try { rs.status() } catch { rs.initiate({_id: "headrace", members: [{_id: 0, host: "mongo:27017"}]}) }
          quit(db.hello().isWritablePrimary ? 0 : 1)
      interval: 10s
      timeout: 10s
      start_period: 60s

  workflowconsumer:
    <<: *headrace
    # The other services use the image that this one builds.
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [worker, --role, consumer]

  workflowrouterconsumer:
    <<: *headrace
    command: [worker, --role, router]

  exporter:
    <<: *headrace
    command: [lag, --export]

  # It listens only once a key exists:
  #   docker compose run --rm serve keys create --operator && docker compose up -d serve
  serve:
    <<: *headrace
    profiles: [serve]
    command: [serve, --host, 0.0.0.0, --port, "8080"]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=4)"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/headrace.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/headrace.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/headrace.yaml:ro
      - ../grafana/dashboard.json:/etc/dashboards/headrace.json:ro
    restart: unless-stopped

volumes:
  kafka:
  mongo:
  prometheus:
