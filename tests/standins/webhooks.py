"""Incoming webhooks of Slack and Discord."""

from .routing import Routes
from .tenant import Tenant, Tenants
from .web import Json, Request, RequestRejectedError, Response, json_response, text_response

SLACK_TEXT, SLACK_SECTION, SLACK_BLOCKS = 40_000, 3_000, 50
DISCORD_CONTENT, DISCORD_EMBEDS, DISCORD_EMBED_TOTAL = 2_000, 10, 6_000


def _identify_by_path(tenants: Tenants, request: Request) -> Tenant:
    _, service, name, key = request.path.split("/")
    tenant = tenants.find_by_name(name)
    if tenant and tenant.settings.webhook_key == key:
        return tenant
    if service == "slack":
        raise RequestRejectedError(text_response("no_service", 404))
    raise RequestRejectedError(json_response({"message": "Unknown Webhook", "code": 10015}, 404))


routes = Routes(_identify_by_path)


@routes.add_route("POST", "/slack/[^/]+/[^/]+")
def post_slack_message(tenant: Tenant, request: Request) -> Response:
    body = request.try_parse_json()
    if body is None:
        return text_response("invalid_payload", 400)
    blocks = body.get("blocks", [])
    if not body.get("text") and not blocks:
        return text_response("no_text", 400)
    sections = [block["text"]["text"] for block in blocks if block.get("type") == "section" and "text" in block]
    if len(blocks) > SLACK_BLOCKS or any(not 0 < len(text) <= SLACK_SECTION for text in sections):
        return text_response("invalid_blocks", 400)
    text = "\n".join(sections) or body.get("text", "")[:SLACK_TEXT]
    tenant.messages.append({"service": "slack", "text": text, "body": body})
    return text_response("ok")


@routes.add_route("POST", "/discord/[^/]+/[^/]+")
def post_discord_message(tenant: Tenant, request: Request) -> Response:
    if not request.headers.get("User-Agent"):
        return text_response("error code: 1010", 403)
    body = request.try_parse_json() or {}
    content, embeds = body.get("content", ""), body.get("embeds", [])
    embedded = [text for embed in embeds for text in _collect_embed_texts(embed)]
    if not content and not embeds:
        return json_response({"message": "Cannot send an empty message", "code": 50006}, 400)
    if len(content) > DISCORD_CONTENT or len(embeds) > DISCORD_EMBEDS or len("".join(embedded)) > DISCORD_EMBED_TOTAL:
        return json_response({"message": "Invalid Form Body", "code": 50035}, 400)
    tenant.messages.append({"service": "discord", "text": "\n".join(filter(None, [content, *embedded])), "body": body})
    if request.query.get("wait") == "true":
        return json_response({"id": str(len(tenant.messages)), "content": content})
    return Response(204)


def _collect_embed_texts(embed: Json) -> list[str]:
    fields = [field[key] for field in embed.get("fields", []) for key in ("name", "value")]
    return [embed.get("title", ""), embed.get("description", ""), *fields, embed.get("footer", {}).get("text", "")]
