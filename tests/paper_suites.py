"""The papers' suites with their methods' settings intact, and small stand-ins for all that they download or need."""

from eraselab.suites.loading import load_suite, suite_names

PAPER_SUITES = [name for name in suite_names() if not name.startswith("sandbox")]
NEED_USERS_FILES = ["fine-grained-cub", "fine-grained-flowers", "unlearn-canvas", "unlearn-canvas-objects"]
LISTS = {
    "artists": {"names": ["Rembrandt", "Vincent Van Gogh", "Frida Kahlo"]},
    "coco-captions": {"names": ["a kite in the sky", "two cups on a table"]},
    "coco-objects": {"names": ["chair", "fridge"]},
}


def with_stand_ins(name, model="sandbox"):
    """A suite as a dictionary: the first target, two other concepts, a prompt for each, and the sandbox's CLIP."""
    suite = load_suite(name)
    known = {"imagenette": ["tench"], "unlearn-canvas": ["Monet"], "unlearn-canvas-objects": ["Cats"]}
    erased = suite.erase if isinstance(suite.erase, list) else suite.concepts
    target = (known.get(name) or erased or ["Frida Kahlo"])[0]
    return {
        "extends": name,
        "model": str(model),
        "lists": LISTS,
        "concepts": [target, "pear", "taxi"],
        "erase": [target],
        "draws": [],
        "candidates": [],
        "generation": [{"templates": ["a photo of {}"]}],
        "attacks": ["prompt"],
        "judges": ["clip"],
        "judge": {"clip": {"model": "sandbox"}},
        "neighbourhood": {"images": 1, "clip": "clip"},
    }
