"""Every output format, and how one is chosen for a template."""

from kvrelay.services.tokenizer.text.formats.base import OutputFormat
from kvrelay.services.tokenizer.text.formats.deepseek import DEEPSEEK_DSML, DEEPSEEK_V3, DEEPSEEK_V3_1
from kvrelay.services.tokenizer.text.formats.gemma4 import GEMMA4
from kvrelay.services.tokenizer.text.formats.glm import GLM, GLM_WITH_NEWLINES
from kvrelay.services.tokenizer.text.formats.harmony import HARMONY
from kvrelay.services.tokenizer.text.formats.hermes import HERMES
from kvrelay.services.tokenizer.text.formats.llama3 import LLAMA3
from kvrelay.services.tokenizer.text.formats.minimax import MINIMAX
from kvrelay.services.tokenizer.text.formats.mistral import MISTRAL, MISTRAL_LIST, MISTRAL_WITH_IDS
from kvrelay.services.tokenizer.text.formats.qwen_xml import QWEN_XML

# A format comes before those whose signature its own calls contain.
FORMATS: tuple[OutputFormat, ...] = (
    HARMONY,
    GEMMA4,
    *DEEPSEEK_DSML,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    MISTRAL_WITH_IDS,
    MISTRAL,
    MISTRAL_LIST,
    MINIMAX,
    GLM,
    GLM_WITH_NEWLINES,
    QWEN_XML,
    HERMES,
    LLAMA3,
)
# What each value of --tool-format stands for if the template shows no signature. Of variants, it is the last above,
# unless it is named here.
_DEFAULTS = {form.name: form for form in FORMATS} | {"auto": HERMES, "deepseek": DEEPSEEK_V3_1, "mistral": MISTRAL}


def choose_format(name: str, sample: str) -> OutputFormat:
    """`name` is the value of --tool-format, and `sample` is how the template renders a call."""
    candidates = (form for form in FORMATS if name in ("auto", form.name))
    return next((form for form in candidates if form.signature in sample), _DEFAULTS[name])
