"""Train a face detector on a timm backbone in a plain PyTorch loop."""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import to_dtype, to_image

from unitbox import Detector, read_image
from unitbox.datasets import read_training_splits
from unitbox.evaluation import evaluate
from unitbox.nn import create_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="YOLO, COCO, Pascal VOC or WIDER FACE labels")
parser.add_argument("output", type=Path, help="the checkpoint to write")
parser.add_argument("--backbone", default="resnet18")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
training, _, _ = read_training_splits(options.data, classes=[], seed=0)
loader = DataLoader(training.records, batch_size=8, shuffle=True, collate_fn=list)
model = create_model(options.backbone, pretrained=options.pretrained, box_loss="siou", focaler=(0.0, 0.95)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader))

for epoch in range(options.epochs):
    for records in loader:
        images = [to_dtype(to_image(read_image(record.path)), scale=True).to(device) for record in records]
        targets = [
            {"boxes": torch.tensor(record.labels.xyxy), "iscrowd": torch.tensor(record.labels.ignored)}
            for record in records
        ]
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

model.save(options.output)
print(evaluate(Detector(model), options.data))
