from tools.public_surface import current, recorded


def test_no_public_name_has_gone():
    assert recorded()
    assert sorted(recorded() - current()) == [], "users rely on these; see docs/stability.md"
