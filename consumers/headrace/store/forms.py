"""Open forms, and their answers. A form is a hook's document, with more fields that lists are read by."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.model.forms import ANSWER_ID, Form
from headrace.model.hooks import letter_id
from headrace.model.letters import Letter
from headrace.model.runs import STORED_FORMAT, Stamps, escape, scoped
from headrace.store.database import Database, Document, Update, WriteRefused
from headrace.store.hooks import FoundHook, assignee_key, callback_document, found_hook, hook_id
from headrace.store.inbox import DEDUPE_MS, mail_id
from headrace.store.schema import MAIL, RUN, under

_FIELDS = ("v", RUN, "hook", "answer", "opened", "settled")
# In place of an answer's sender, when the form's timeout came first.
_TIMEOUT = "timeout"


class FoundForm(NamedTuple):
    hook: FoundHook
    token: str
    form: Form
    # Its place in lists: the time, and then its digest.
    place: str
    # Whether it has had its answer or its timeout.
    is_settled: bool

    @property
    def opened(self) -> int:
        return int(self.place.partition("/")[0])


class Forms:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def find(self, digest: str) -> FoundForm | None:
        found = await self._database.find(MAIL, {"hook": digest}, fields=_FIELDS, limit=1, index="hook")
        return next(iter(await self._read([each for each in found if "opened" in each])), None)

    async def page(
        self, workspace: str, assignee: str | None, run_id: str | None, after: str, limit: int
    ) -> list[FoundForm]:
        """Oldest first. Some may be settled, or of runs that have ended."""
        where: Document = {"form_in": escape(workspace)}
        index = "forms"
        if assignee is not None:
            where, index = where | {"assignee": assignee_key(escape(workspace), assignee)}, "assigned"
        if run_id is not None:
            where, index = where | {"_id": under(f"{scoped(workspace, run_id)}/hooks")}, "_id_"
        where["opened"] = {"$gt": after}
        sort = [("opened", 1)]
        return await self._read(
            await self._database.find(MAIL, where, fields=_FIELDS, sort=sort, limit=limit, index=index)
        )

    async def show(self, forms: Sequence[tuple[str, str]]) -> None:
        """Put forms in their workspaces' lists. Each is given as its run's key and its digest."""
        updates = [
            Update({"_id": hook_id(key, digest), "settled": None}, {"$set": {"form_in": key.partition("/")[0]}})
            for key, digest in forms
        ]
        await self._database.update(MAIL, updates)

    async def answer(self, found: FoundForm, letter: Letter, stamps: Stamps, sender: str) -> bool:
        """Store the answer, unless there is one. `sender` is unique, to tell a repeat of this write from another's."""
        document = callback_document(found.hook, letter, stamps, self._database.now_ms())
        return await self._settle(document, sender)

    async def unlist(self, found: FoundForm) -> None:
        """It also marks the form as settled for good, since a letter's id lapses."""
        where = {"_id": hook_id(found.hook.key, found.hook.digest)}
        change = {"$set": {"settled": True}, "$unset": {"form_in": "", "assignee": ""}}
        await self._database.update(MAIL, [Update(where, change)])

    async def expire(self, key: str, letter: str) -> bool:
        """Use up the id of a form's answer. False if the answer has it already."""
        expires = self._database.now_ms() + DEDUPE_MS
        return await self._settle(
            {"_id": _mail_id(key, letter), "v": STORED_FORMAT, RUN: key, "expires": expires}, _TIMEOUT
        )

    async def _settle(self, document: Document, sender: str) -> bool:
        outcome = await self._database.insert(MAIL, [document | {"sender": sender}])
        for reason in outcome.refused.values():
            raise WriteRefused(f"MongoDB refused the answer: {reason}")
        if not outcome.duplicates:
            return True
        return bool(await self._database.find(MAIL, {"_id": document["_id"], "sender": sender}, fields=()))

    async def _read(self, documents: Sequence[Document]) -> list[FoundForm]:
        if not documents:
            return []
        hooks = list(map(found_hook, documents))
        ids = [_mail_id(each.key, letter_id(each.about.token, ANSWER_ID)) for each in hooks]
        used = {each["_id"] for each in await self._database.find(MAIL, {"_id": {"$in": ids}}, fields=())}
        return [
            FoundForm(hook, hook.about.token, hook.about.form, document["opened"], id in used or "settled" in document)
            for document, hook, id in zip(documents, hooks, ids, strict=True)
            if hook.about.form is not None
        ]


def _mail_id(key: str, letter: str) -> str:
    return mail_id(key, f"signal:{letter}")
