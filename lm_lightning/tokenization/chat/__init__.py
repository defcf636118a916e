"""Chat templates. `writer` turns a conversation into text, `template` into ids, and `examples` into training data."""

from lm_lightning.tokenization.chat.messages import Conversation, Message, Unfit, message_text
from lm_lightning.tokenization.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "Conversation", "Message", "Unfit", "message_text"]
