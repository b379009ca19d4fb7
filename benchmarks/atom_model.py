"""Measure a CIFAR-10 bundle under every family of attack."""

from pathlib import Path

from benchmarks.atom_common import accepted, argument_parser, ood_folders, print_table
from oodguard_training.evaluate import evaluate


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--bundle", default="cifar10-atom")
    parser.add_argument("--json", type=Path, help="for the whole evaluation, with intervals")
    arguments = parser.parse_args()
    data = arguments.data
    sets = ood_folders(data) | {"CIFAR-100": data / "cifar100/test"}
    # One of CIFAR-100's test images is also among CIFAR-10's training images, and is left out.
    inside = data / "cifar10/test"
    result = evaluate(
        arguments.bundle, inside, sets, ["all"], apart=["CIFAR-100"], skip_unusable=True
    )
    if arguments.json:
        arguments.json.write_text(result.to_json())
    print_table([{"Set": name or "Mean", **accepted(result, name)} for name in [None, *sets]])
    print(
        f"Accuracy: {result.id.accuracy}", f"ID rejected: {result.id.rejected_at_gamma}", sep="\n"
    )
    for forced in result.forced_rejections:
        print(f"ID rejected under {forced.condition}: {forced.rejected_at_5}")


if __name__ == "__main__":
    main()
