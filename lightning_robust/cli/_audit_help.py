"""What `audit --help` prints. Building the parser would import Lightning and torchmetrics, which takes seconds."""

import sys

EXAMPLE = "lightning-robust audit timm/resnet18.a1_in1k --data photos/ --eps 4/255"

_HELP = f"""\
usage: lightning-robust audit MODEL --data FOLDER --eps RADIUS [options]

  {EXAMPLE}
  lightning-robust audit last.ckpt --model my_package.MyModule --data my_package.MyData --eps 8/255

Measures a model's accuracy under attack, and writes report.html and report.json. Run it again to resume.

The model:
  MODEL                   A timm or Hugging Face classifier, by its name on the hub or its folder; or a
                          checkpoint or a file of weights. Without it, the class has to load its own weights.
  --model CLASS           The class of a checkpoint: a name of this library, or a path such as
                          my_package.MyModule. Set its arguments as in --model.width 64.
  --ckpt_path FILE        MODEL, as fit and test name it.
  --submodule PATH        The dotted path of the net, if the module's step does not show it.
  --members PATH          The dotted path of an ensemble's members, if there are several lists of nets.
  --task CLASS            Classification, Segmentation, Regression or MultiLabel, if the model does not show it.

The data:
  --data FOLDER|CLASS     A folder of splits, of class folders, or of images only; or a LightningDataModule.
                          Without labels, the audit measures whether the model's own answers are stable.
                          Set its arguments as in --data.image_size 256 or --data.num_workers 4.
  --class-map FILE        Lines such as "my_cats: tabby", for folders not named as the model's classes are.
  --class-names LIST      The names of the model's classes, in the order of its outputs.
  --class-order ORDER     numeric or sorted: whether folders 0, 1, 2, 10 are its labels so, or as 0, 1, 10, 2.
  --split test|val        Default: test.
  --max-samples N         Audit a random choice of this many.
  --input-key KEY         Where the inputs are in a batch.
  --target-key KEY        Where the labels are in a batch.
  --seed_everything N     That of the training run, if the data's split depends on it.

The threat:
  --eps RADIUS            Required. How far an attack may move an input, where pixels run from 0 to 1: 4/255.
  --norm linf|l2|l1       Default: linf.
  --bounds "[LOW, HIGH]"  Of the inputs, each a number or a list; or null for none. Default: [0, 1].
  --mask LIST             True for each entry of a sample that an attack may change.
  --mean LIST             The normalisation that the model expects, if it does not normalise inside.
  --std LIST              With the mean.
  --channel-axis N        The axis of a batch that those two run along. Default: 1.

The measurements:
  --preset NAME           quick, the default, or thorough for results to publish.
  --skip LIST             Any of "[curve, masking, equivariance, geometric, transfer, diversity]".
  --attacks LIST          In place of the preset's: "[{{class_path: PGD, init_args: {{eps: 4/255}}}}]".
  --extra-attacks LIST    Beside the preset's.
  --metrics LIST          Further metrics, in the same form. Each of these lists may also map names to classes.
  --group NAME            For the equivariance error. Default for images: C4.
  --transform CLASS       The range of the geometric search, such as Affine.
  --search CLASS          That search, such as HolderSearch.
  --seed N                Of the attacks, and of the choice of samples. Default: 0.

The report:
  --out FOLDER            For the progress and the report. Default: audit.
  --fail-under SHARE      Exit with 1 if robust accuracy is below this, or in doubt. For other audits it tests
                          stability, or the attacked mIoU or exact match.
  --keep-adversarial      Save each adversarial input beside the report.
  --examples N            The most inputs that each gallery shows; 0 shows none of the data. Default: 6.
  --name TEXT             The report's title.
  --progress true|false   Show a bar. Default: true.

The run:
  --config FILE           A YAML file with these options, or that of the training run.
  --print_config          Print the options as YAML, and exit.
  --accelerator NAME      As for a Trainer. Default: auto.
  --devices N             The ranks on each machine. Default: 1, or those of torchrun.
  --num-nodes N           The machines. Default: 1, or those of torchrun.
  --precision NAME        As for a Trainer. Default: that of the training run's config, or 32.
  --help                  Print this. For a class's arguments: --task.help Segmentation.
"""


def exit_with_help_if_asked(words: list[str]) -> None:
    if {"--help", "-h", "--model.help", "--data.help"} & set(words):
        print(_HELP, end="")
        sys.exit(0)
