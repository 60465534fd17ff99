"""Which class a folder stands for, and what is never guessed."""

import unicodedata

import pytest

from lightning_robust.data._class_matching import ModelClasses, match_folders
from lightning_robust.data._imagenet import imagenet_classes


@pytest.fixture(scope="module")
def imagenet():
    return ModelClasses(1000, list(imagenet_classes(1000).values()))


def named(*names, **settings):
    return ModelClasses(len(names), names, **settings)


def labels(folders, model, class_map=None, in_training=None):
    matching = match_folders(folders, model, class_map or {}, in_training)
    return [matching.labels[folder] for folder in folders]


def test_names_synonyms_ids_and_numbers(imagenet):
    expected = {"tench": 0, "Tinca_Tinca": 0, "goldfish, Carassius auratus": 1, "great-white-shark": 2, "007": 7}
    expected |= {"n01440764": 0, "n02085620-Chihuahua": 151, "n02012849": 134, "N03126707_crane": 517, "999": 999}
    expected |= {"jack_o_lantern": 607}
    assert labels(list(expected), imagenet) == list(expected.values())
    assert labels([unicodedata.normalize("NFD", "Café")], named("tea", "café")) == [1]


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("crane", r"may be 'crane' \(134\) or 'crane' \(517\)"),
        ("maillot", r"may be 'maillot' \(638\) or 'maillot, tank suit' \(639\)"),
        ("cardigan", r"\(264\) or 'cardigan' \(474\)"),
        ("golden_retreiver", r"is near 'golden retriever' \(207\)"),
        ("retriever", r"is near .*retriever"),
        ("1000", r"\['1000'\]"),
        ("-1", r"\['-1'\]"),
        ("n99999999", r"\['n99999999'\]"),
    ],
)
def test_what_is_unknown_or_ambiguous_is_refused(imagenet, folder, message):
    with pytest.raises(ValueError, match=f"{message}.*--class-map"):
        labels(["tench", folder], imagenet)


def test_a_whole_name_wins_once_its_rivals_have_folders_or_if_it_was_trained_on(imagenet):
    assert labels(["maillot", "maillot, tank suit"], imagenet) == [638, 639]
    assert labels(["a"], named("A", "a", are_folders=True)) == [1]


def test_an_id_needs_imagenets_class_at_its_position(imagenet):
    with pytest.raises(ValueError, match="n01440764"):
        labels(["n01440764"], imagenet._replace(names=imagenet.names[::-1]))
    assert labels(["n01440764"], named("cat", "tench", ids=["n02123045", "n01440764"])) == [1]


def test_classes_that_are_called_by_numbers_are_never_taken_by_position():
    assert labels(["1", "2", "010"], named("1", "10", "2")) == [0, 2, 1]
    with pytest.raises(ValueError, match=r"\['0'\]"):
        labels(["0", "1"], named("1", "2", "3"))


def test_a_class_map_comes_first_and_a_mistyped_line_is_refused(imagenet):
    class_map = {"crane": "517", "Kite": "n03888257", "my_cats": "tabby"}
    assert labels(["crane", "kite", "my cats", "tench"], imagenet, class_map) == [517, 701, 281, 0]
    assert labels(["crane"], imagenet, class_map) == [517]
    with pytest.raises(ValueError, match="not there: 'kites'"):
        labels(["kite"], imagenet, {"kites": "parachute"})
    with pytest.raises(ValueError, match="'taby', which is given for 'cats', is near 'tabby"):
        labels(["cats"], imagenet, {"cats": "taby"})


def test_a_model_without_names():
    matching = match_folders(["cat", "dog"], ModelClasses(2), {}, None)
    assert (matching.labels, "sorted order" in matching.method) == ({"cat": 0, "dog": 1}, True)
    assert labels(["dog"], ModelClasses(2), in_training=["cat", "dog"]) == [1]
    assert labels(["3", "7"], ModelClasses(10)) == [3, 7]
    assert labels(["cat", "dog"], ModelClasses(2), {"cat": "1", "dog": "0"}) == [1, 0]
    assert labels(["n01443537", "tabby"], ModelClasses(1000)) == [1, 281]
    with pytest.raises(ValueError, match="have no names"):
        labels(["cat", "dog"], ModelClasses(3))


def test_numbers_that_sort_in_another_order_need_names_or_a_training_split():
    folders = sorted(map(str, range(12)))
    with pytest.raises(ValueError, match="--class-names"):
        labels(folders, ModelClasses(12))
    assert labels(folders, ModelClasses(12), in_training=folders) == list(range(12))
    assert labels(folders, named(*map(str, range(12)), may_differ=True)) == list(map(int, folders))


def test_names_for_display_keep_the_order_of_the_training_split():
    folders = ["cat", "dog"]
    assert labels(folders, named("Cat", "Alsatian", may_differ=True), in_training=folders) == [0, 1]
    assert labels(folders, named("Dog", "Cat", may_differ=True), in_training=folders) == [1, 0]
    for names, in_training in ((("Alsatian", "Cat"), folders), (("Cat", "Alsatian"), None)):
        with pytest.raises(ValueError, match=r"\['dog'\]"):
            labels(folders, named(*names, may_differ=True), in_training=in_training)


def test_the_order_of_numbered_folders_may_be_given():
    folders = sorted(map(str, range(1, 13)))
    with pytest.raises(ValueError, match="--class-order numeric"):
        labels(folders, ModelClasses(12))
    assert labels(folders, ModelClasses(12, order="sorted")) == list(range(12))
    assert labels(folders, ModelClasses(12, order="numeric"), in_training=folders) == [int(f) - 1 for f in folders]
    assert labels(["3", "7"], ModelClasses(10, order="numeric")) == [3, 7]
    for given, model, message in (
        (["3", "7"], ModelClasses(10, order="sorted"), "a folder for each"),
        (["cat", "dog"], ModelClasses(2, order="numeric"), "called by numbers"),
        (folders, named(*folders, order="numeric"), "which the model has for label"),
    ):
        with pytest.raises(ValueError, match=message):
            labels(given, model)


def test_an_id_matches_beside_a_class_for_the_background(imagenet):
    ids = ["n01440764", "n03710637", "n03710721", "n15075141"]
    assert labels(ids, named("background", *imagenet.names)) == [1, 639, 640, 1000]
    assert labels(ids, named(*imagenet.names, "background")) == [0, 638, 639, 999]
