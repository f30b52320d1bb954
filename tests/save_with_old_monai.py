"""Run by `test_old_monai.py` under MONAI 1.4.0: save one network in each published layout, and its results."""

import re
import sys
from pathlib import Path

import monai
import numpy as np
import torch
from monai.networks.nets.swin_unetr import SwinUNETR, filter_swinunetr


def renamed(state, pattern, replacement):
    return {re.sub(pattern, replacement, key): value for key, value in state.items()}


def save_with_old_monai(folder):
    assert monai.__version__ == "1.4.0"
    torch.manual_seed(0)
    network, image = SwinUNETR((64, 64, 64), 1, 3, feature_size=12).eval(), torch.randn(1, 1, 64, 64, 64)
    with torch.no_grad():
        for parameter in network.parameters():  # No tensor keeps a value that a fresh network would share.
            parameter += 0.02 * torch.randn_like(parameter)
        expected = {"image": image, "logits": network(image), "features": network.swinViT(image)}

    state, encoder = network.state_dict(), network.swinViT.state_dict()
    heads = {
        "rotation_head": torch.nn.Linear(192, 4),
        "contrastive_head": torch.nn.Linear(192, 512),
        "conv": torch.nn.Sequential(torch.nn.Conv3d(192, 96, 3)),
    }
    pretrainer = torch.nn.ModuleDict({"swinViT": network.swinViT, **heads})
    pretrained, optimizer = pretrainer.state_dict(), torch.optim.AdamW(pretrainer.parameters()).state_dict()
    swinvit = {"state_dict": renamed(renamed(encoder, "^", "module."), "mlp.linear", "mlp.fc")}
    ssl = renamed(renamed(encoder, r"^(layers\d)", r"\1.0"), "^", "encoder.")
    # MONAI's own loaders vouch for the two released layouts.
    network.load_from(swinvit)
    assert {filter_swinunetr(*item)[0] for item in ssl.items()} == set(renamed(encoder, "^", "swinViT."))
    ssl |= {"encoder.mask_token": torch.zeros(1, 12), "out.conv.conv.weight": torch.zeros(1, 12, 1, 1, 1)}

    files = {
        "expected.pt": expected,
        "model.pt": {"epoch": 9, "best_acc": np.float32(0.8), "state_dict": state},
        "model_backbone.pt": {"epoch": 9, "best_acc": np.float64(0.8), "state_dict": renamed(state, "^", "backbone.")},
        "model_bestValRMSE.pt": {
            "global_step": 9,
            "state_dict": renamed(pretrained, "^", "module."),
            "optimizer": optimizer,
        },
        "model_final_epoch.pt": {"epoch": 9, "state_dict": pretrained, "optimizer": optimizer},
        "final_model.pth": pretrained,
        "model_swinvit.pt": swinvit,
        "ssl_pretrained_weights.pth": {"model": ssl},
    }
    for name, content in files.items():
        torch.save(content, folder / name)


if __name__ == "__main__":
    save_with_old_monai(Path(sys.argv[1]))
