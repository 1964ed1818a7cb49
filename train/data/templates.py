"""Finds the chat template that the settings name."""

from pathlib import Path

from ...model.errors import UserError, blaming
from .tokenizer import HuggingFaceTokenizer, Tokenizer

BUILT_IN = {
    "plain": ("<|{{ message.role }}|>\n{{ message.content }}{{ eos_token }}\n", "<|assistant|>\n"),
    "chatml": ("<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n", "<|im_start|>assistant\n"),
}


def find_template(setting: str, tokenizer: Tokenizer) -> str | None:
    if setting == "none":
        return None
    if setting in BUILT_IN:
        turn, prompt = BUILT_IN[setting]
        start = "{{ bos_token }}" * bool(tokenizer.start)
        turns = "{% for message in messages %}" + turn + "{% endfor %}"
        return start + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    if "{%" in setting or "{{" in setting:
        return setting
    with blaming(f"data.chat_template={setting}"):
        advice = "Give `plain`, `chatml`, `none`, a Jinja template or its UTF-8 file, or a model that has one."
        file = Path(setting).expanduser()
        try:
            found = file.read_text("utf-8-sig") if file.is_file() else HuggingFaceTokenizer.load(setting).chat_template
        except (OSError, UnicodeError, UserError) as error:
            raise UserError(f"cannot be read. {advice}") from error
        if not found:
            raise UserError(f"holds no chat template. {advice}")
        return found
