import json
import shutil
import subprocess
import sys

from kvrelay.shared.grammar.tokenizer import load_grammar_tokenizer
from tests.support.models import EOS_TOKEN_ID, VOCAB_SIZE, tiny_model


def test_the_config_gives_the_eos_token_and_tokens_that_tokenizer_json_lacks(tmp_path):
    shutil.copy(tiny_model() / "tokenizer.json", tmp_path)
    added = {str(VOCAB_SIZE): {"content": "<think>", "special": False}}
    config = {"eos_token": {"content": "<|im_end|>"}, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, _ = load_grammar_tokenizer(tmp_path)
    assert (tokenizer.eos_tokens, tokenizer.vocab_size) == ([EOS_TOKEN_ID], VOCAB_SIZE + 1)
    assert tokenizer.tokenize_str("<think>", parse_special=True) == [VOCAB_SIZE]


def test_the_fork_server_loads_no_heavy_library():
    script = (
        "import sys; from kvrelay.shared.grammar import children\n"
        "assert not isinstance(children._load(sys.argv[1], None), str)\n"
        "print(*{'torch', 'transformers', 'numpy', 'grpc'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_model()], text=True).split() == []
