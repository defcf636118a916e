"""Chat templates: from a conversation to text (`writer`), to ids (`template`), and to training `examples`."""

from lm_lightning.tokenization.chat.messages import Conversation, Message, Unfit, message_text
from lm_lightning.tokenization.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "Conversation", "Message", "Unfit", "message_text"]
