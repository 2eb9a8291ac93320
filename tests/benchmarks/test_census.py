import json

from benchmarks.census import find_configs, refusal_of

SHAPE = {"vocab_size": 128000, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


def written(path, model_type, **settings):
    path.write_text(json.dumps({"model_type": model_type, "num_hidden_layers": 2, **SHAPE, **settings}))
    return path


def test_a_sidecar_is_not_counted_but_decides_its_config(tmp_path):
    config = written(tmp_path / "big_config.json", "llama")
    assert refusal_of(config) is None
    (tmp_path / "big_hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert find_configs(tmp_path) == [config]
    assert "NVFP4" in refusal_of(config)


def test_a_model_without_a_family_must_pass_the_workers_checks(tmp_path):
    assert refusal_of(written(tmp_path / "olmo.json", "olmo2")) is None
    assert "not a sliding window" in refusal_of(written(tmp_path / "olmo.json", "olmo2", sliding_window=1000))
