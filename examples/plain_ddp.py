"""Plain PyTorch with one copy of the data on each node: `torchrun --nproc_per_node 2 examples/plain_ddp.py DATA`."""

import sys

import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import DataLoader, load_decathlon_datalist
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import rankwise

KEYS = ["image", "label"]


def main(dataset_dir: str, classes: int = 3, epochs: int = 2) -> torch.nn.Module:
    device = rankwise.whoami().device
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    steps = [T.LoadImaged(KEYS, ensure_channel_first=True), T.NormalizeIntensityd("image"), T.SpatialPadd(KEYS, 24)]
    steps += [T.RandSpatialCropd(KEYS, 24)]
    dataset = rankwise.SharedCacheDataset(load_decathlon_datalist(f"{dataset_dir}/dataset.json"), steps)
    dataset.prepare()  # optional: the ranks split the preprocessing now, instead of during the first epoch
    sampler = torch.utils.data.DistributedSampler(dataset)
    network = torch.nn.parallel.DistributedDataParallel(UNet(3, 1, classes, (8, 16, 32), (2, 2)).to(device))
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(dataset, batch_size=2, sampler=sampler):
            loss = loss_function(network(batch["image"].to(device)), batch["label"].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: last loss {loss.item():.4f}")
    dist.destroy_process_group()
    return network.module


if __name__ == "__main__":
    main(sys.argv[1])
