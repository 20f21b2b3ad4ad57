"""The flags of the SteerLM data scripts, which do not take Hydra overrides."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from nemo_like_aligner.common import UserError
from nemo_like_aligner.tools import parse_positive_integer


def run_command(name: str, description: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(name, description=description)
    add_flag = parser.add_argument
    if name.startswith("preprocess"):
        add_flag("-dir", "--output_directory", "--output-directory", required=True, help="for train.jsonl, val.jsonl")
        add_flag("--input-file", help="a local copy of the dataset, instead of downloading it")
    else:
        add_flag("--input-file", required=True, help="chat records")
        add_flag("--output-file", required=True)
    if name.startswith("preprocess_helpsteer"):
        add_flag("--validation-file", help="requires --input-file; by default, that file is split")
    if name == "preprocess_helpsteer2_data":
        add_flag("-oh", "--only_helpfulness", action="store_true")
        add_flag("-pref", "--preference", action="store_true", help="write pairs, for the Bradley-Terry losses")
    if name == "attribute_annotate":
        add_flag("--host", default="127.0.0.1")
        add_flag("--port", type=parse_positive_integer, default=5555)
        add_flag("--model_name", "--model-name", default="reward_model")
        add_flag("--add-eos", action="store_true")
        add_flag("--batch-size", type=parse_positive_integer, default=8, help="conversations per request")
        add_flag("--concurrency", type=parse_positive_integer, default=4, help="requests in flight")
        add_flag("--timeout", type=parse_positive_integer, default=6000, help="seconds, for startup and per response")
    args = parser.parse_args(arguments)

    from nemo_like_aligner.tools.steerlm import annotate, prepare  # after parsing, so that --help is fast

    if name == "attribute_annotate":
        annotate.annotate_file(args)
    elif name == "process_to_regression_format":
        prepare.convert_to_regression_format(args.input_file, Path(args.output_file).expanduser())
    elif name == "preprocess_openassistant_data":
        prepare.convert_open_assistant(Path(args.output_directory).expanduser(), args.input_file)
    elif args.validation_file and not args.input_file:
        raise UserError("--validation-file requires --input-file")
    else:
        options = {flag: getattr(args, flag, False) for flag in ("only_helpfulness", "preference")}
        input_files = [path for path in (args.input_file, args.validation_file) if path]
        dataset = "nvidia/HelpSteer2" if name == "preprocess_helpsteer2_data" else "nvidia/HelpSteer"
        prepare.convert_helpsteer(Path(args.output_directory).expanduser(), dataset, input_files, **options)
