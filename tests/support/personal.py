"""Using every feature that stores a payload, through any client."""

import base64
import os
import re
import zlib

import pytest

import headrace
from tests.apps import personal as apps


def use_everything(client, text, workspace="acme"):
    """Check that each payload comes back, and leave runs of every kind, open and finished."""
    here = {"workspace": workspace}
    assert client.start(apps.parent, text, run_id="parent", **here).result(30) == text
    assert client.start(apps.quick, text * 2000, run_id="large", **here).result(30) == text * 2000
    assert client.start(apps.logging_in, apps.Login(password=text), **here).result(30) == text

    failed = client.start(apps.failing, text, run_id="failed", **here)
    with pytest.raises(headrace.RunFailed, match=text):
        failed.result(30)
    assert text in failed.describe().error.traceback
    with pytest.raises(headrace.RunFailed, match=text):
        failed.fork(from_step="fail#1").result(30)
    failed.signal("too-late", text)

    assert client.start(apps.waiting, text, signal=("go", text), **here).result(30) == [text, text]
    client.start(apps.waiting, text, run_id="open", signal=("unread", text), **here)
    client.run("never-started", **here).signal("go", text)
    for run_id in ("holder", "waiter"):
        client.start(apps.locked, text, run_id=run_id, **here)
    client.locks.set("outside", text, ttl=None, **here)
    assert client.locks.get("outside", **here).value == text

    diary = client.start(apps.Diary, {"lines": [text]}, run_id="diary", **here)
    assert diary.update("write", text) == text
    with pytest.raises(headrace.Rejected, match=text):
        diary.update("write", f"!{text}")
    assert diary.query("has", text) == [text, text]
    client.rows.changed("people", "1", "created", row={"name": text}, **here)


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


def documents_in(kit):
    collections = kit._world.server.collections
    return [(name, document) for name, each in collections.items() for document in each.documents.values()]


def records_in(kit):
    cluster = kit._world.cluster
    return [record for lane in cluster.topics for record in cluster.records(lane)]


def holding(text, things):
    """The documents or records that have the text anywhere, even in compressed `types`."""

    def has(thing):
        shown = repr(thing)
        packed = (base64.b64decode(each) for each in re.findall(r"(?<=['\"])eJ[A-Za-z0-9+/]+=*(?=\\?['\"])", shown))
        return text in shown or any(text.encode() in zlib.decompress(each) for each in packed)

    return list(filter(has, things))
