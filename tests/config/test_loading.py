import pytest

from cryobench.config import load_settings, settings_from_json, settings_to_json
from cryobench.config.loading import settings_from_dict
from cryobench.config.training import AugmentSettings
from cryobench.core.errors import SettingsError
from cryobench.experiment.study import Study

GRID = "grid: {datasets: [melt_ponds], encoders: [unet]}\n"
OWN = "datasets:\n  own: {images: 'i/*.png', masks: 'm/{stem}.png', bands: [TIR], %s}\n"
TWO_CLASSES = "classes: {a: 0, b: 1}"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "params.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_settings(path, overrides)

    return load


def test_defaults_are_the_papers(load):
    settings = load(GRID)
    assert settings.train.model_dump() == {
        "epochs": 80,
        "batch_size": 8,
        "lr": 0.0001,
        "weight_decay": 0.05,
        "eval_interval": 5,
        "crop": None,
        "precision": "fp32",
        "steps": None,
        "augment": dict.fromkeys([*AugmentSettings.model_fields, "flips", "scale", "gain"], 0),
        "rare_crops": 0,
        "labelled_crops": False,
        "frozen_layers": (),
        "dice": 0,
        "class_weights": "none",
        "warmup": 0,
        "decay": "stepped",
        "encoder_lr_factor": 1,
        "average": 0,
        "patience": 0,
    }
    assert settings.grid.seeds == (234,)
    assert settings.few_shot.fractions == (0.1,)
    assert settings.lr_search.rates == (0.01, 0.001, 0.0001, 0.00001)


@pytest.mark.parametrize("spelling", ["1e-4", "1E-4", "1.0e-4", "0.0001", "'1e-4'", ".0001"])
def test_a_rate_is_a_number_however_it_is_spelt(load, spelling):
    assert load(GRID + f"train: {{lr: {spelling}}}").train.lr == 0.0001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(load, encoding):
    text = GRID + OWN % "classes: {névé: 0, no: 1}" + "train:\n  # epochs: 3\n"
    settings = load(text.replace("\n", "\r\n").encode(encoding))
    assert list(settings.datasets["own"].classes) == ["névé", "no"]
    assert settings.train.epochs == 80


def test_text_pasted_from_a_word_processor(load):
    settings = load(GRID + "store:\N{NO-BREAK SPACE}“my runs”\n")
    assert settings.store == "my runs"


def test_set_reaches_nested_keys_and_lists(load):
    settings = load(GRID, "train.lr=3e-3", "grid.seeds=[1, 2]", "grid.protocols=few_shot")
    assert (settings.train.lr, settings.grid.seeds) == (0.003, (1, 2))
    assert settings.grid.protocols == ("few_shot",)


def test_set_changes_only_one_of_two_blocks_that_share_an_anchor(load):
    text = GRID + (OWN % TWO_CLASSES).replace("own:", "own: &same") + "  twin: *same\n"
    datasets = load(text, "datasets.twin.bands=[VV]").datasets
    assert (datasets["own"].bands, datasets["twin"].bands) == (("TIR",), ("VV",))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "train: {epoch: 3}",
            "train: unknown key 'epoch'. Did you mean 'epochs'? Valid keys: epochs,",
        ),
        ("stor: x", "top level: unknown key 'stor'. Did you mean 'store'?"),
        ("cluster: {volume: {claim: a, path: b}}", "Valid keys: claim, mount_path"),
        (OWN % f"{TWO_CLASSES}, band: [a]", "datasets.own: unknown key 'band'"),
        ("recipe: fastest", "Valid recipes: paper"),
        ("device: gpu", "Valid devices: auto, cpu, cuda"),
        ("train: {epochs: true}", "train.epochs: expected a number, found true"),
        ("train: {epochs: 0}", "train.epochs: should be greater than or equal to 1, found 0"),
        ("train: {lr: .nan}", "train.lr"),
        ("train: 3", "train: expected a block"),
        ("lr_search: {rates: [1e-3, 0.001]}", "0.001 is listed twice"),
        ("lr_search: {rates: []}", "the list is empty"),
        ("store: a\nstore: b", "line 3: found duplicate key"),
        ("train:\n\tepochs: 3", "Use spaces, not tabs"),
        (OWN % "classes: {a: 0, b: 0}", "mask value 0 is in both a and b"),
        (OWN % "classes: {a: 0, b: 1}, ignore: 1", "mask value 1 is in both ignore and b"),
        (OWN % "classes: {0: a, 1: b}", "write the name first"),
        (OWN % "classes: {lake: 1}", "the background among them"),
        (OWN % f"{TWO_CLASSES}, group: '('", "not a regular expression"),
        (OWN % f"{TWO_CLASSES}, band_map: {{B4: VV}}", "Valid bands: TIR"),
        ((OWN % TWO_CLASSES).replace("[TIR]", "[B02, b2]"), "B02 and b2 name the same band"),
        ((OWN % TWO_CLASSES).replace("i/*.png", "*/*.png"), "only one *"),
        ((OWN % TWO_CLASSES).replace("{stem}", "{name}"), "Valid placeholders: split, stem"),
        ((OWN % TWO_CLASSES).replace("[TIR]", "'B4, B3'"), "put a list in brackets: [B4, B3]"),
        (OWN % "classes: {a: [0, 0, 0], b: 1}", 'Write a colour as "#rrggbb"'),
        (OWN % "classes: {a: 0, b: #ff0000}", "line"),
        (OWN % "classes: {a: 255, b: '#FFFFFF'}", "is in both a and b"),
        ("s3: {endpoint: 'http://me:secret@127.0.0.1'}", "must not hold a password"),
        ((OWN % TWO_CLASSES).replace("own", "../up"), "a dataset's name"),
    ],
)
def test_mistakes_are_named(load, text, expected):
    with pytest.raises(SettingsError) as error:
        load(GRID + text)
    assert expected in str(error.value)


def test_all_mistakes_come_in_one_message(load):
    with pytest.raises(SettingsError, match=r"(?s)Valid protocols: frozen.*unknown key 'rate'"):
        load(GRID + "train: {rate: 1}", "grid.protocols=[fewshot]")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("grid.encoders=[u-net]", "Did you mean 'unet'? Valid encoders: unet, vit"),
        ("grid.datasets=[ponds]", "Valid datasets: "),
        ("grid.encoders=[timm:resnet18.nope]", "resnet18.a1_in1k"),
        ("grid.encoders=[timm:resnte18]", "The nearest names are"),
    ],
)
def test_unknown_names_list_the_valid_ones(load, tmp_path, override, expected):
    with pytest.raises(SettingsError) as error:
        Study.from_settings(load(GRID, override), tmp_path)
    assert expected in str(error.value)


def test_json_for_pods_keeps_every_value(load):
    settings = load(GRID + OWN % "classes: {'z {{x}}': [3, 4], 'a $(y)': 1}, group: '^(.+)$'")
    text = settings_to_json(settings)
    assert "{{" not in text
    assert "$" not in text
    assert settings_from_json(text).model_dump() == settings.model_dump()
    assert list(settings_from_json(text).datasets["own"].classes) == ["z {{x}}", "a $(y)"]


def laughs(levels, line):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n}: &a{n} {line % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, levels)
    )


@pytest.mark.parametrize(
    ("text", "overrides", "limit"),
    [
        ("store: " + "[" * 30 + "]" * 30, [], "30 levels"),
        ("store: " + "{a: " * 5000, [], "30 levels"),
        ("store:\n" + "- " * 5000, [], "30 levels"),
        ("store: &a [*a]", [], "30 levels"),
        ("train: &a {<<: *a}", [], "30 levels"),
        ("", ["store=" + "[" * 5000], "30 levels"),
        ("", ["a." * 5000 + "b=1"], "30 levels"),
        (laughs(12, "[%s]"), [], "20,000 values"),
        (laughs(12, "{<<: [%s]}"), [], "20,000 values"),
        (f"a: &a {'x' * 2000}\nb: [{'*a, ' * 1000}]", [], "2,000,000 characters"),
    ],
    ids=range(10),
)
def test_past_a_limit_is_refused_in_a_line(load, text, overrides, limit):
    with pytest.raises(SettingsError, match=rf"\A.{{0,300}}{limit}.{{0,150}}\Z"):
        load(GRID + text, *overrides)


def test_limits_hold_for_a_dict_and_for_json():
    own, shared = {}, ["x"]
    own["train"] = own
    for _ in range(12):
        shared = [shared] * 9
    for data, limit in [(own, "30 levels"), ({"store": shared}, "20,000 values")]:
        with pytest.raises(SettingsError, match=limit):
            settings_from_dict(data)
    with pytest.raises(SettingsError, match="30 levels"):
        settings_from_json("[" * 5000)


def test_within_the_limits_aliases_and_merge_keys_work(load):
    values = ", ".join(map(str, range(2, 200)))
    first = (OWN % f"{TWO_CLASSES}, ignore: [{values}]").replace("own:", "own: &same")
    twins = "".join(f"  twin{n}: {{<<: *same, bands: [VV]}}\n" for n in range(85))
    twin = load(GRID + first + twins).datasets["twin84"]
    assert (twin.bands, len(twin.ignore)) == (("VV",), 198)
    with pytest.raises(SettingsError, match="store: should be a valid string"):
        load(GRID + "store: " + "[" * 29 + "]" * 29)


def test_a_message_does_not_grow_with_its_input(load):
    for text in ("x" * 50_000 + ": [", "recipe: " + "x" * 50_000):
        with pytest.raises(SettingsError) as error:
            load(GRID + text)
        assert len(str(error.value)) < 1_500
    assert str(error.value).endswith("Valid recipes: paper, fair, best")
    assert len(str(SettingsError("a line\n" * 10**5))) <= 8_000


def test_curly_quotes_within_a_name_are_its_own(load):
    assert load(GRID + "store: runs/„neu“\n").store == "runs/„neu“"
