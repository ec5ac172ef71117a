"""Stable Diffusion 1.x's config files and vocabulary, around random networks a tenth as wide."""

from eraselab.timing.architecture import save_random_stable_diffusion

NARROW = {
    "unet/config.json": {"block_out_channels": [16, 16, 32, 32], "norm_num_groups": 4, "cross_attention_dim": 16},
    "vae/config.json": {"block_out_channels": [4, 4, 8, 8], "norm_num_groups": 2},
    "text_encoder/config.json": {
        "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    },
}  # fmt: skip


def save_narrow_model(folder):
    save_random_stable_diffusion(folder, changes=NARROW)
    return folder
