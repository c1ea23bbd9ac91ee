"""Every setting, with its default and bounds. `load_settings` gathers them from their sources."""

import base64
import ipaddress
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from headrace.model.dev_server import dev_key, dev_url
from headrace.model.durations import parse_duration, parse_rate
from headrace.model.errors import ConfigError
from headrace.model.local_stack import Addresses, read_addresses
from headrace.model.setting_sources import CONFIG_VARIABLE, SettingSources, nearest
from headrace.model.topics import RETENTION_DAYS, TOPICS

DEFAULT_PARTITIONS = 10
_NO_STACK = Addresses()


def _rate(text: str) -> str:
    parse_rate(text)
    return text.strip().lower()


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) and value.strip()[-1:].isalpha() else _number(value)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


RateText = Annotated[str, AfterValidator(_rate)]
Seconds = Annotated[float, Field(ge=0, le=86400, allow_inf_nan=False), BeforeValidator(_seconds)]
Count = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_number)]


_ORIGIN = r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)


class KafkaSettings(_Section):
    bootstrap_servers: str = _NO_STACK.bootstrap_servers
    topic_prefix: str = ""
    replication_factor: Count | None = None
    """None means 3, or every broker if there are fewer."""
    options: dict[str, str | bool | int | float] = Field(default_factory=dict, repr=False)
    group_protocol: Annotated[Literal["classic", "consumer"], BeforeValidator(_lower)] = "classic"
    oauth_token_provider: str | None = None
    """`module:function`, which returns an OAUTHBEARER token and its expiry."""

    @field_validator("options", mode="before")
    @classmethod
    def _no_callback(cls, value: object) -> object:
        # The environment's underscores have become dots.
        if isinstance(value, dict) and value.keys() & {"oauth_cb", "oauth.cb"}:
            raise ValueError(
                "cannot hold oauth_cb; name that function in kafka.oauth_token_provider, as module:function"
            )
        return value

    @field_validator("oauth_token_provider", mode="before")
    @classmethod
    def _function(cls, value: object) -> object:
        if value is not None and not (isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", value)):
            raise ValueError("should be text that names a function, such as myapp.kafka_login:token")
        return value

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _servers(cls, value: object) -> str:
        listed = value if isinstance(value, list | tuple) else re.split(r"[,;\s]+", str(value))
        servers = [str(server).strip() for server in listed if server]
        pattern = r"(\w+://)?([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?"
        if not servers or not all(re.fullmatch(pattern, server) for server in servers):
            raise ValueError("should be host:port, or several with commas between them")
        return ",".join(servers)

    @field_validator("topic_prefix")
    @classmethod
    def _prefix(cls, value: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9._-]{0,200}", value):
            raise ValueError("should be at most 200 letters, digits, dots, hyphens and underscores")
        return value


def _mongo_uri(value: str) -> str:
    if not value.strip().startswith(("mongodb://", "mongodb+srv://")):
        raise ValueError("should begin with mongodb:// or mongodb+srv://")
    return value.strip()


class MongoSettings(_Section):
    uri: str = Field(default=_NO_STACK.mongo_uri, repr=False)
    database: str = "headrace"

    @field_validator("uri")
    @classmethod
    def _uri(cls, value: str) -> str:
        return _mongo_uri(value)

    @field_validator("database")
    @classmethod
    def _database(cls, value: str) -> str:
        if not re.fullmatch(r'[^/\\. "$\x00-\x1f]+', value) or len(value.encode()) > 63:
            raise ValueError('should be 1 to 63 bytes with no space and none of / \\ . " $')
        return value


class DeliverySettings(_Section):
    max_attempts: Annotated[Count, Field(ge=3)] = 64
    retry_seconds: Seconds = 5.0
    dead_after_seconds: Annotated[Seconds, Field(gt=0)] = 10.0

    @property
    def stall_seconds(self) -> float:
        """How long a worker's event loop, or one of its lanes, may stand still."""
        return max(3 * self.dead_after_seconds, 5)


class ThrottleSettings(_Section):
    soft: RateText = "100/min"
    hard: RateText = "5000/h"

    @property
    def is_set(self) -> bool:
        """Whether anyone named a limit. Until then the workspace `default` is unlimited."""
        return bool(self.model_fields_set)


class QuarantineSettings(_Section):
    memory_mb: Count = 512


class EncryptionSettings(_Section):
    keys: tuple[str, ...] = Field(default=(), repr=False)
    """Master keys in base64. The first wraps workspaces' data keys, and all unwrap them."""

    @field_validator("keys", mode="before")
    @classmethod
    def _keys(cls, value: object) -> tuple[str, ...]:
        # Text may be a JSON list, or keys with commas or line breaks between them.
        listed = value if isinstance(value, list | tuple) else re.findall(r"[^\s,\[\]\"'\ufeff]+", str(value))
        return tuple(_master_key(key, number) for number, key in enumerate(listed, 1))


def _master_key(key: object, number: int) -> str:
    remedy = "make one with `openssl rand -base64 32`"
    try:
        raw = base64.b64decode(key.strip() if isinstance(key, str) else "?", altchars="-_", validate=True)
    except ValueError:
        raise ValueError(f"key {number} is not base64; {remedy}") from None
    if len(raw) != 32:
        raise ValueError(f"key {number} has {len(raw)} bytes once decoded, and should have 32; {remedy}")
    return base64.b64encode(raw).decode()


class FlowWorksheet(_Section):
    workspace_field: str
    workspace_type: Annotated[Literal["text", "object_id", "integer", "uuid"], BeforeValidator(_lower)] | None = None
    """The type of that field in a row that a flow creates. None means that of the rows that exist."""

    @field_validator("workspace_field")
    @classmethod
    def _path(cls, value: str) -> str:
        parts = value.strip().split(".")
        if parts == ["_id"] or parts[0] == "_cause" or not all(re.fullmatch(r"[^$\0][^\0]*", part) for part in parts):
            raise ValueError("should be a field's name or a dotted path, such as tenant.id, and not _id or _cause")
        return value.strip()


class FlowSettings(_Section):
    allow_networks: tuple[str, ...] = ()
    source_uri: str | None = Field(default=None, repr=False)
    worksheets: dict[str, FlowWorksheet] = Field(default_factory=dict)

    @field_validator("source_uri")
    @classmethod
    def _source_uri(cls, value: str | None) -> str | None:
        return value and _mongo_uri(value)

    @field_validator("worksheets", mode="before")
    @classmethod
    def _worksheets(cls, value: object) -> object:
        # The environment gives JSON.
        with suppress(ValueError, RecursionError):
            value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(value, dict) or not all(isinstance(each, dict | FlowWorksheet) for each in value.values()):
            raise ValueError('should name each collection with its field: {"deals": {"workspace_field": "tenant"}}')
        for name in value:
            if not re.fullmatch(r"(?!system\.)[^$\0.]+(\.[^$\0.]+)*", str(name)) or len(str(name).encode()) > 200:
                raise ValueError(f"{name!r} is not a collection's name: up to 200 bytes, with no $ and no `system.`")
        return value

    @field_validator("allow_networks", mode="before")
    @classmethod
    def _networks(cls, value: object) -> tuple[str, ...]:
        listed = value if isinstance(value, list | tuple) else re.findall(r"[^\s,\[\]\"']+", str(value))
        try:
            return tuple(str(ipaddress.ip_network(str(each).strip())) for each in listed)
        except ValueError as error:
            raise ValueError(f"{error}; list addresses or networks, such as 127.0.0.1 or 10.20.0.0/16") from None


class WorksheetSettings(_Section):
    flood: RateText = "1000/s"


class Settings(BaseSettings):
    """Headrace's settings. It reads no environment itself, so a child process rebuilds its parent's exactly."""

    model_config = SettingsConfigDict(
        env_prefix="HEADRACE_", env_nested_delimiter="__", extra="forbid", hide_input_in_errors=True
    )

    kafka: KafkaSettings = Field(default_factory=KafkaSettings)
    mongo: MongoSettings = Field(default_factory=MongoSettings)
    delivery: DeliverySettings = Field(default_factory=DeliverySettings)
    throttle: ThrottleSettings = Field(default_factory=ThrottleSettings)
    quarantine: QuarantineSettings = Field(default_factory=QuarantineSettings)
    worksheets: WorksheetSettings = Field(default_factory=WorksheetSettings)
    encryption: EncryptionSettings = Field(default_factory=EncryptionSettings)
    flows: FlowSettings = Field(default_factory=FlowSettings)
    partitions: Count | dict[str, Count] = DEFAULT_PARTITIONS
    replicas: Count = 1
    threads: Count | None = None
    router_threads: Count | None = None
    max_in_flight: Count = 1000
    max_in_flight_mb: Count = 64
    max_waiting_starts: Count = 100_000
    max_waiting_steps: Count = 100_000
    max_pending_dates: Count = 1_000_000
    lane_share: Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)] = 0.8
    metrics_host: Annotated[str, Field(min_length=1)] = "0.0.0.0"
    metrics_port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(_number)] = 9464
    public_url: str | None = None
    allowed_origins: tuple[str, ...] = ()
    drain_seconds: Seconds = 25.0
    retention_days: Annotated[float, Field(le=365_000, allow_inf_nan=False)] = 30.0
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    log_format: Annotated[Literal["auto", "json", "console"], BeforeValidator(_lower)] = "auto"

    def partitions_for(self, topic: str) -> int:
        """How many partitions a topic, named without its prefix, should have."""
        if isinstance(self.partitions, int):
            return self.partitions
        return self.partitions.get(topic, self.partitions.get("default", DEFAULT_PARTITIONS))

    @field_validator("partitions")
    @classmethod
    def _topics(cls, value: int | dict[str, int]) -> int | dict[str, int]:
        if isinstance(value, int):
            return value
        names = {name.lower(): name for name in ("default", *(topic.name for topic in TOPICS))}
        for key in value:
            if key.lower() not in names:
                raise ValueError(f"{key!r} is not a topic{nearest(key, names.values())}")
        return {names[key.lower()]: count for key, count in value.items()}

    @field_validator("public_url")
    @classmethod
    def _public_url(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(rf"{_ORIGIN}(/[^\s?#]*)?", value.strip(), re.IGNORECASE):
            raise ValueError("should be the address of `headrace serve`, such as https://headrace.example.com")
        return value and value.strip().rstrip("/")

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _allowed_origins(cls, value: object) -> tuple[str, ...]:
        # Text may be a JSON list, or origins with commas between them.
        listed = value if isinstance(value, list | tuple) else re.findall(r"[^\s,\"']+", str(value).strip("[] "))
        origins = tuple(str(each).strip().rstrip("/").lower() for each in listed)
        for origin in origins:
            if origin != "*" and not re.fullmatch(_ORIGIN, origin):
                raise ValueError(f"{origin!r} should be a scheme and a host with no path, such as https://example.com")
        # Browsers leave a default port out.
        return tuple(each.removesuffix(":443" if each.startswith("https") else ":80") for each in origins)

    @field_validator("retention_days")
    @classmethod
    def _outlasts_topics(cls, value: float) -> float:
        if value <= RETENTION_DAYS:
            raise ValueError(f"should exceed the topics' {RETENTION_DAYS} days, so that a replayed start finds its run")
        return value

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


def load_settings(config: Path | None = None, **overrides: Any) -> Settings:
    """Gather the settings. Overrides beat the environment, which beats the file. None counts as not given."""
    sources = SettingSources(Settings)
    if stack := read_addresses():
        sources.add({"kafka.bootstrap_servers": stack.bootstrap_servers, "mongo.uri": stack.mongo_uri}, "local stack")
    if file := config or os.environ.get(CONFIG_VARIABLE):
        sources.add_file(Path(file))
    sources.add_environment()
    sources.add(overrides, "")
    try:
        settings = Settings(**sources.merged())
        if settings.public_url is None and (url := dev_url(settings.mongo.uri, settings.mongo.database)):
            settings.public_url = url
        is_local = stack is not None and settings.mongo.uri == stack.mongo_uri
        if (
            is_local
            and "keys" not in settings.encryption.model_fields_set
            and (key := dev_key(settings.mongo.database))
        ):
            settings.encryption = EncryptionSettings(keys=(key,))
        return settings
    except ValidationError as error:
        raise ConfigError(sources.explain(error)) from None
