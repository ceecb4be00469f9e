"""From messages to tokens. Every message's text reaches the prompt, as text, or the conversation is refused."""

from anyshard.chat.messages import BadMessage, Message, checked_messages
from anyshard.chat.template import ChatTemplate

__all__ = ["BadMessage", "ChatTemplate", "Message", "checked_messages"]
