from scripts.graph_picture import PICTURE, picture


def test_the_picture_shows_what_is_emitted_today():
    assert PICTURE.read_text() == picture(), "Run: python -m scripts.graph_picture"
