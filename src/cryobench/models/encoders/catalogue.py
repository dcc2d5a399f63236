"""The built-in encoders. Bands are in each model's official order, and taps are 0-based.

A licence marked "code" is the repository's; separate terms for the weights were not checked.
A `revision` is a commit at which other public projects fetch that very file.
"""

from dataclasses import replace

from cryobench.config.protocols import CUTTING, GROWING_TREES, REGRESSING
from cryobench.core.bands import RGB
from cryobench.models.encoders.declaration import (
    Anatomy,
    Departure,
    Encoder,
    Statistics,
    Variant,
    Weights,
    lazy,
)

S2_L1C = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12")
S2_L2A = tuple(band for band in S2_L1C if band != "B10")
S1 = ("VV", "VH")

TAPS_OF_12 = (3, 5, 7, 11)
TAPS_OF_24 = (7, 11, 15, 23)

REFLECTANCE = "reflectance x 10,000"
EIGHT_BIT = "0 to 255"
TERRAMIND_S2 = Statistics(
    mean=(1390.458, 1503.317, 1718.197, 1853.91, 2199.1, 2779.975, 2987.011, 3083.234, 3132.22,
          3162.988, 2424.884, 1857.648),
    std=(2106.761, 2141.107, 2038.973, 2134.138, 2085.321, 1889.926, 1820.257, 1871.918, 1753.829,
         1797.379, 1434.261, 1334.311),
    units=REFLECTANCE,
)  # fmt: skip
TERRAMIND_S1 = Statistics(mean=(-12.599, -20.293), std=(5.195, 5.890), units="dB")


def _on_drive(file: str, identity: str) -> Weights:
    return Weights(
        file,
        url=f"https://drive.usercontent.google.com/download?id={identity}&export=download&confirm=t",
        page=f"https://drive.google.com/file/d/{identity}",
    )


UNET = Encoder(
    name="unet",
    summary="U-Net, from scratch",
    build=lazy("unet:build"),
    fixed_size=False,
    decoder="unet",
    is_baseline=True,
    citation="Ronneberger et al. 2015, arXiv:1505.04597",
)
VIT = Encoder(
    name="vit",
    summary="ViT-B/16, from scratch",
    build=lazy("vit:build_baseline"),
    input_size=224,
    taps=TAPS_OF_12,
    depth=12,
    citation="Dosovitskiy et al. 2020, arXiv:2010.11929",
)
CROMA = Encoder(
    name="croma",
    summary="CROMA large",
    build=lazy("croma:build"),
    convert=lazy("croma:convert"),
    variants=(
        Variant("optical", S2_L2A, taps=TAPS_OF_24, depth=24),
        Variant("sar", S1),
        Variant("joint", S2_L2A + S1),
    ),
    input_size=120,
    taps=TAPS_OF_12,
    depth=12,
    recipes={"paper": Departure(taps=TAPS_OF_12)},
    weights=Weights(
        "CROMA_large.pt",
        hub="antofuller/CROMA",
        revision="0dd28e3d633bd6715856ae9890e8c49360040598",
    ),
    licence="MIT (code)",
    citation="Fuller et al. 2023, arXiv:2311.00566",
)
DOFA = Encoder(
    name="dofa",
    summary="DOFA base",
    build=lazy("dofa:build"),
    convert=lazy("dofa:convert"),
    by_wavelength=True,
    input_size=224,
    taps=TAPS_OF_12,
    depth=12,
    weights=Weights(
        "DOFA_ViT_base_e100.pth",
        hub="earthflow/DOFA",
        revision="7a5219e48d2f8848511b0fabea7920a8836bc480",
    ),
    licence="CC-BY-4.0",
    citation="Xiong et al. 2024, arXiv:2403.15356",
)
GFM_SWIN = Encoder(
    name="gfm_swin",
    summary="GFM, Swin-B",
    build=lazy("swin:build_gfm"),
    convert=lazy("swin:convert_gfm"),
    bands=RGB,
    input_size=192,
    weights=Weights("gfm.pth", page="https://github.com/mmendiet/GFM"),
    licence="Apache-2.0 (code)",
    citation="Mendieta et al. 2023, arXiv:2302.04476",
)
PRITHVI = Encoder(
    name="prithvi",
    summary="Prithvi-EO-1.0 100M",
    build=lazy("vit:build_prithvi_v1"),
    convert=lazy("vit:convert_prithvi"),
    bands=("B2", "B3", "B4", "B8A", "B11", "B12"),
    input_size=224,
    taps=TAPS_OF_12,
    depth=12,
    # Zeros in the last two channels equal the paper's dropping them from the patch kernel.
    recipes={"paper": Departure(taps=(11,), band_map={"B11": None, "B12": None})},
    weights=Weights(
        "Prithvi_EO_V1_100M.pt",
        hub="ibm-nasa-geospatial/Prithvi-EO-1.0-100M",
        revision="f3a9ea7a1723621b0aeceb4de993093704d712c5",
    ),
    statistics=Statistics(
        (775, 1081, 1229, 2497, 2204, 1611), (1282, 1270, 1399, 1368, 1292, 1155), REFLECTANCE
    ),
    licence="Apache-2.0",
    citation="Jakubik et al. 2023, arXiv:2310.18660",
)
PRITHVI_V2 = Encoder(
    name="prithvi_v2",
    summary="Prithvi-EO-2.0 300M",
    build=lazy("vit:build_prithvi_v2"),
    convert=lazy("vit:convert_prithvi"),
    bands=PRITHVI.bands,
    input_size=224,
    taps=TAPS_OF_24,
    depth=24,
    recipes={"paper": Departure(band_map={"B8A": "B8"})},
    weights=Weights(
        "Prithvi_EO_V2_300M.pt",
        hub="ibm-nasa-geospatial/Prithvi-EO-2.0-300M",
        revision="9eb1b1102806593963daa333bcc491b1c6f8562f",
    ),
    statistics=Statistics(
        (1087, 1342, 1433, 2734, 1958, 1363), (2248, 2179, 2178, 1850, 1242, 1049), REFLECTANCE
    ),
    licence="Apache-2.0",
    citation="Szwarcman et al. 2024, arXiv:2412.02732",
)
REMOTECLIP = Encoder(
    name="remoteclip",
    summary="RemoteCLIP ViT-B/32",
    build=lazy("vit:build_remoteclip"),
    convert=lazy("vit:convert_remoteclip"),
    bands=RGB,
    input_size=224,
    taps=TAPS_OF_12,
    depth=12,
    weights=Weights(
        "RemoteCLIP-ViT-B-32.pt",
        hub="chendelong/RemoteCLIP",
        revision="bf1d8a3ccf2ddbf7c875705e46373bfe542bce38",
    ),
    statistics=Statistics((122.771, 116.746, 104.094), (68.501, 66.632, 70.323), EIGHT_BIT),
    licence="Apache-2.0 (code)",
    citation="Liu et al. 2023, arXiv:2306.11029",
)
SATLASNET = Encoder(
    name="satlasnet",
    summary="SatlasNet, Swin-V2-B",
    build=lazy("swin:build_satlasnet"),
    convert=lazy("swin:convert_satlasnet"),
    bands=("B4", "B3", "B2", "B5", "B6", "B7", "B8", "B11", "B12"),
    input_size=128,
    recipes={"paper": Departure(band_map={"B4": "B2", "B2": "B4"})},
    weights=Weights("sentinel2_swinb_si_ms.pth", hub="allenai/satlas-pretrain"),
    licence="ODC-BY",
    citation="Bastani et al. 2022, arXiv:2211.15660",
)
SCALE_MAE = Encoder(
    name="scale_mae",
    summary="Scale-MAE large",
    build=lazy("vit:build_scale_mae"),
    convert=lazy("vit:convert_scale_mae"),
    bands=RGB,
    input_size=224,
    taps=TAPS_OF_24,
    depth=24,
    options={"resolution": 1.0},
    weights=Weights(
        "scalemae-vitlarge-800.pth",
        url="https://github.com/bair-climate-initiative/scale-mae/releases/download/base-800/scalemae-vitlarge-800.pth",
    ),
    licence="CC-BY-NC-4.0 (non-commercial)",
    citation="Reed et al. 2022, arXiv:2212.14532",
)
SPECTRALGPT = Encoder(
    name="spectralgpt",
    summary="SpectralGPT+",
    build=lazy("spectralgpt:build"),
    convert=lazy("spectralgpt:convert"),
    bands=S2_L2A,
    input_size=128,
    taps=TAPS_OF_12,
    depth=12,
    weights=Weights(
        "SpectralGPT+.pth", url="https://zenodo.org/records/8412455/files/SpectralGPT+.pth"
    ),
    licence="GPL-3.0 (code)",
    citation="Hong et al. 2023, arXiv:2311.07113",
)
S12_MOCO = Encoder(
    name="s12_moco",
    summary="SSL4EO-S12 MoCo, ViT-S/16",
    build=lazy("vit:build_ssl4eo"),
    convert=lazy("vit:convert_moco"),
    bands=S2_L1C,
    input_size=224,
    taps=TAPS_OF_12,
    depth=12,
    weights=_on_drive("B13_vits16_moco_0099.pth", "1LREGuI6w7Gq6Xm0jFQdxxtp8QkmLvJWk"),
    licence="CC-BY-4.0",
    citation="Wang et al. 2022, arXiv:2211.07044",
)
S12_DINO = replace(
    S12_MOCO,
    name="s12_dino",
    summary="SSL4EO-S12 DINO, ViT-S/16",
    convert=lazy("vit:convert_dino"),
    weights=_on_drive("B13_vits16_dino_0099_ckpt.pth", "1CseO5vvMReGlAulm5o4ZgbjUgj8VlAH7"),
)
S12_MAE = replace(
    S12_MOCO,
    name="s12_mae",
    summary="SSL4EO-S12 MAE, ViT-S/16",
    convert=lazy("vit:convert_mae"),
    variants=(
        Variant("optical", S2_L1C),
        Variant("sar", S1, Weights("B2_vits16_mae_ep99.pth", hub="wangyi111/SSL4EO-S12")),
    ),
    weights=_on_drive("B13_vits16_mae_0099_ckpt.pth", "1QTBKl1asxgQCNd6bO2azXZNPfoQ3Sazv"),
)
S12_DATA2VEC = replace(
    S12_MOCO,
    name="s12_data2vec",
    summary="SSL4EO-S12 Data2Vec, BEiT-S/16",
    build=lazy("vit:build_data2vec"),
    convert=lazy("vit:convert_data2vec"),
    weights=_on_drive("B13_vits16_data2vec_0099_ckpt.pth", "1VbIGBwzZYndv4v1vx9FiD6IP-YwsHEns"),
)
TERRAMIND = Encoder(
    name="terramind",
    summary="TerraMind 1.0 large",
    build=lazy("terramind:build"),
    convert=lazy("terramind:convert"),
    variants=(
        Variant("optical", S2_L2A, statistics=TERRAMIND_S2),
        Variant("sar", S1, statistics=TERRAMIND_S1),
        Variant(
            "joint",
            S2_L2A + S1,
            statistics=Statistics(
                TERRAMIND_S2.mean + TERRAMIND_S1.mean,
                TERRAMIND_S2.std + TERRAMIND_S1.std,
                f"{REFLECTANCE}, and dB",
            ),
        ),
    ),
    input_size=224,
    taps=TAPS_OF_24,
    depth=24,
    recipes={"paper": Departure(band_map={"B9": "B10"})},
    weights=Weights(
        "TerraMind_v1_large.pt",
        hub="ibm-esa-geospatial/TerraMind-1.0-large",
        revision="3ca567c5494310528269402a96ba4f13ceefc87c",
    ),
    licence="Apache-2.0",
    citation="Jakubik et al. 2025, arXiv:2504.11171",
)

# In the order of the checkpoint's table of groups.
GALILEO_GROUPS = {
    "S1": S1,
    "S2_RGB": ("B2", "B3", "B4"),
    "S2_Red_Edge": ("B5", "B6", "B7"),
    "S2_NIR_10m": ("B8",),
    "S2_NIR_20m": ("B8A",),
    "S2_SWIR": ("B11", "B12"),
    "SRTM": ("ELEVATION", "SLOPE"),
}
GALILEO_STATISTICS = Statistics(
    mean=(-11.7287, -18.8556, 1395.34, 1338.40, 1343.10, 1543.86, 2186.20, 2525.09, 2410.34,
          2750.29, 2234.91, 1474.53, 673.02, 5.9301),
    std=(4.8871, 5.7303, 917.70, 913.30, 1092.68, 1047.22, 1048.01, 1143.69, 1098.98, 1204.47,
         1145.98, 980.24, 983.07, 8.1674),
    units=f"dB, {REFLECTANCE}, metres and degrees",
)  # fmt: skip


def _galileo(size: str, taps: tuple[int, ...]) -> Encoder:
    return Encoder(
        name=f"galileo_{size}",
        summary=f"Galileo {size}",
        build=lazy("galileo:build"),
        convert=lazy("galileo:convert"),
        bands=tuple(band for group in GALILEO_GROUPS.values() for band in group),
        groups=tuple(GALILEO_GROUPS.values()),
        # Twelve patches of 8 px, the most that it saw in pre-training.
        input_size=96,
        fixed_size=False,
        taps=taps,
        depth=taps[-1] + 1,
        options={"patch": 8, "month": 5, "resolution": 10},
        choices={"patch": range(1, 9), "month": range(12)},
        needs_resolution=True,
        weights=Weights(
            f"models/{size}/encoder.pt",
            hub="nasaharvest/galileo",
            revision="f039dd5dde966a931baeda47eb680fa89b253e4e",
        ),
        statistics=GALILEO_STATISTICS,
        licence="MIT",
        citation="Tseng et al. 2025, arXiv:2502.09356",
    )


GALILEO = _galileo("nano", (0, 1, 2, 3)), _galileo("tiny", TAPS_OF_12), _galileo("base", TAPS_OF_12)

CONVNEXT = Encoder(
    name="convnext_lite",
    summary="ConvNeXt lite, a ConvNeXt-T without its last stage, pretrained on ImageNet-12k",
    build=lazy("convnext:build"),
    convert=lazy("convnext:convert"),
    bands=RGB,
    input_size=224,
    fixed_size=False,
    weights=Weights(
        "model.safetensors",
        hub="timm/convnext_tiny.in12k_ft_in1k",
        revision="aa096f03029c7f0ec052013f64c819b34f8ad790",
    ),
    statistics=Statistics((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), EIGHT_BIT),
    anatomy=Anatomy(has_depthwise=True, has_first_stage=True),
    licence="Apache-2.0",
    citation="Liu et al. 2022, arXiv:2201.03545",
)
LOGISTIC = replace(
    CONVNEXT,
    name="logistic",
    summary="Logistic Regression, on frozen ConvNeXt features, for few labels",
    input_size=512,
    fitting=REGRESSING,
)
FOREST = Encoder(
    name="forest",
    summary="Random Forest, on the bands and their local statistics",
    build=lazy("pixels:local_statistics"),
    input_size=256,
    fixed_size=False,
    fitting=GROWING_TREES,
    citation="Breiman 2001, doi:10.1023/A:1010933404324",
)
THRESHOLD = Encoder(
    name="threshold",
    summary="Band Threshold, the best cut of one band or normalised difference",
    build=lazy("pixels:bands_alone"),
    input_size=256,
    fixed_size=False,
    fitting=CUTTING,
)

BUILT_IN = {
    encoder.name: encoder
    for encoder in (
        *(UNET, VIT, CROMA, DOFA, GFM_SWIN, PRITHVI, REMOTECLIP, SATLASNET, SCALE_MAE),
        *(SPECTRALGPT, S12_MOCO, S12_DINO, S12_MAE, S12_DATA2VEC, TERRAMIND, PRITHVI_V2),
        *(*GALILEO, CONVNEXT, LOGISTIC, FOREST, THRESHOLD),
    )
}
