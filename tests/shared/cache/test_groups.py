import random

import pytest

from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache, Window
from tests.support.simulation import layout_of


def gemma(num_layers):
    return layout_of([0 if (layer + 1) % 6 == 0 else 1024 for layer in range(num_layers)], 64)


@pytest.mark.parametrize(("num_layers", "window_slabs"), [(26, 6), (34, 6), (48, 5), (62, 6)])
def test_gemma_3s_full_attention_takes_one_slab_a_page(num_layers, window_slabs):
    layout = gemma(num_layers)
    assert (layout.chain.num_slabs, layout.windows[0].num_slabs) == (1, window_slabs)


@pytest.mark.parametrize("windows", [[0, 0, 0], [48, 48]])
def test_a_models_only_group_keeps_the_chains_keys_and_all_layers(windows):
    layout = layout_of(windows)
    [kind] = layout.kinds
    assert (kind.stored_key(b"key"), kind.num_slabs, kind.format.num_layers) == (b"key", 1, len(windows))


def test_the_groups_tags_never_change():
    layout = layout_of([48, 0, 48])
    assert [group.tag for group in layout.groups] == [b"window 48, layers 0 2", b"full, layers 1"]
    assert len({kind.stored_key(bytes(32)) for kind in layout.kinds}) == 3


@pytest.mark.parametrize("seed", range(40))
def test_every_layer_has_a_place_of_its_own_inside_a_slab(seed):
    rng = random.Random(seed)
    kinds = [LayerCache(EveryPage(), 2, 32), *(LayerCache(Window(size), rng.choice([2, 8]), 16) for size in (7, 100))]
    layers = rng.choices(kinds, k=rng.randint(1, 60))
    layout = CacheLayout(layers, "float16", 16)
    located = [layout.locate(layer) for layer in range(len(layers))]
    assert len({(group.tables[place.slab], place.layer) for group, place in located}) == len(layers)
    for group, place in located:
        assert place.layer < place.layers_per_slab == layout.slab_bytes / group.format.layer_bytes


@pytest.mark.parametrize("window", [1, 2, 4, 5, 6, 9])
def test_a_window_keeps_the_oldest_key_that_any_token_of_the_next_page_sees(window):
    [group] = layout_of([window], page_size=4).groups
    for edge in range(8):
        assert group.first_needed(edge) == max(0, edge * 4 - window + 1) // 4
