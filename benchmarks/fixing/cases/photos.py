"""Random crops of scikit-image's photographs, normalized as for ImageNet."""

import torch
from skimage import data
from torchvision.transforms import v2


def usual_photos():
    return [
        data.astronaut(),
        data.coffee(),
        data.stereo_motorcycle()[0],
        data.brick(),
        data.coins(),
        data.rocket(),
    ]


def fresh_photos():
    return [data.chelsea(), data.camera(), data.immunohistochemistry(), data.stereo_motorcycle()[1][:, :300]]


def crops(photos, count, side, seed):
    crop = v2.Compose(
        [
            v2.ToImage(),
            v2.RGB(),
            v2.RandomResizedCrop(side, scale=(0.3, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    torch.manual_seed(seed)
    return torch.stack([crop(photos[index % len(photos)]) for index in range(count)])
