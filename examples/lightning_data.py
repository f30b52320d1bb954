"""Lightning with one copy of the data on each node: `python examples/lightning_data.py DATA [STRATEGY]`."""

import sys

import lightning
import torch
from monai import transforms as T
from monai.data import DataLoader, load_decathlon_datalist
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import rankwise

KEYS = ["image", "label"]


class Cases(lightning.LightningDataModule):
    """With `partitioned`, pass `use_distributed_sampler=False` to the `Trainer`: the dataset is divided already."""

    def __init__(self, dataset_dir: str, partitioned: bool = False) -> None:
        super().__init__()
        self.dataset_dir, self.partitioned = dataset_dir, partitioned
        self.steps = [T.LoadImaged(KEYS, ensure_channel_first=True), T.NormalizeIntensityd("image")]
        self.steps += [T.SpatialPadd(KEYS, 24), T.RandSpatialCropd(KEYS, 24)]

    def setup(self, stage: str) -> None:
        kind = rankwise.PartitionedCacheDataset if self.partitioned else rankwise.SharedCacheDataset
        self.dataset = kind(load_decathlon_datalist(f"{self.dataset_dir}/dataset.json"), self.steps)
        self.dataset.prepare()

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.dataset, batch_size=2, shuffle=True)


class Segmenter(lightning.LightningModule):
    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        self.network = UNet(3, 1, classes, (8, 16, 32), (2, 2))
        self.loss = DiceCELoss(to_onehot_y=True, softmax=True)

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.loss(self.network(batch["image"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


if __name__ == "__main__":
    strategy = sys.argv[2] if len(sys.argv) > 2 else "ddp"
    trainer = lightning.Trainer(devices=2, strategy=strategy, max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Segmenter(), datamodule=Cases(sys.argv[1]))
