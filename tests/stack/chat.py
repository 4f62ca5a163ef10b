"""What the Slack and Discord fakes have received."""

from stack.waiting import wait_until
from standins.client import Tenant


def wait_for_message(tenant: Tenant, *substrings: str) -> str:
    """Returns the latest message that contains all `substrings`. A run can settle before its alert is sent."""

    def find_latest_message() -> str | None:
        texts = [str(message["text"]) for message in reversed(tenant.list_messages())]
        return next(
            (text for text in texts if all(substring.lower() in text.lower() for substring in substrings)), None
        )

    try:
        return wait_until(find_latest_message, f"a message with {substrings}", timeout=120)
    except TimeoutError as error:
        raise TimeoutError(f"{error}; received: {[message['text'] for message in tenant.list_messages()]}") from None
