"""Time the search for near copies. Usage: python benchmarks/near_copies.py COUNT different|alike|identical"""

import resource
import sys
import time

import torch

from toughen.data import from_arrays
from toughen.data.copies import find_copies, is_near_copy

COPIED_SHARE = 0.1


def with_noise(images):
    return images + torch.randint(4, images.shape, dtype=torch.uint8)


def main(count, kind):
    torch.manual_seed(0)
    pixels = torch.randint(240, (count, 1, 8, 8), dtype=torch.uint8)
    if kind == "alike":
        pixels = with_noise(pixels[:1].expand_as(pixels))
    if kind == "identical":
        pixels.zero_()
    copied = int(COPIED_SHARE * count)
    if kind == "different":
        pixels[-copied:] = with_noise(pixels[:copied])
    images = from_arrays(pixels, torch.zeros(count)).hashed()

    started = time.process_time()
    (grouped,) = find_copies([images]).image_sets
    print(f"{len(grouped.groups.unique()):,} groups in {time.process_time() - started:.1f} s")

    queries = from_arrays(with_noise(pixels[-2 * copied : -copied]), torch.zeros(copied))
    started = time.process_time()
    found = int(is_near_copy(queries, grouped.balls[grouped.balls[:, -1] > 0]).sum())
    print(f"{found:,} of {copied:,} new images taken for near copies in {time.process_time() - started:.1f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024:,} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
