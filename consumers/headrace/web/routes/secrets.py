"""A workspace's secrets, for an operator's key or one made with --manage. No route returns a value."""

from fastapi import Response

from headrace.client.results import Page
from headrace.client.secrets import AsyncSecrets, SecretInfo, SecretNotFound
from headrace.web.contract import Body, Managing, Routes, Segment
from headrace.web.problems import ProblemError, answer

routes = Routes("secrets")


class SetSecret(Body):
    """`hosts` are where the value may go, such as api.example.com, *.example.com or localhost:8000."""

    value: str
    hosts: list[str]


@routes.add("GET /workspaces/{workspace}/secrets", {200: Page[SecretInfo]})
async def list_secrets(request: Managing, workspace: Segment) -> Response:
    """List the workspace's secrets by name, without their values."""
    return answer(Page(await AsyncSecrets(request.connection).list(workspace=workspace)))


@routes.add("PUT /workspaces/{workspace}/secrets/{name}", {200: SecretInfo}, body=SetSecret)
async def set_secret(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Store or replace a secret. 409 if the server has no `encryption.keys`."""
    body = request.read(SetSecret)
    return answer(await AsyncSecrets(request.connection).set(name, body.value, hosts=body.hosts, workspace=workspace))


@routes.add("DELETE /workspaces/{workspace}/secrets/{name}", {204: None})
async def delete_secret(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Delete a secret. Steps that name it fail from now on."""
    try:
        await AsyncSecrets(request.connection).delete(name, workspace=workspace)
    except SecretNotFound as error:
        raise ProblemError(404, "SECRET_NOT_FOUND", str(error)) from None
    return Response(status_code=204)
