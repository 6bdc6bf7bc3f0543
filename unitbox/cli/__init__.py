"""The command line. Each command parses, calls and prints, and imports heavy libraries only when it runs."""

from typing import Any

import click

from unitbox.cli.detect import detect
from unitbox.cli.evaluate import evaluate
from unitbox.cli.export import export
from unitbox.cli.printing import EXIT_INTERRUPTED, configure_output, discard_unwritable_output, print_message
from unitbox.cli.train import train
from unitbox.errors import UnitBoxError, format_exception_reason


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with configure_output():
                return super().invoke(ctx)
        except UnitBoxError as error:
            print_message(error)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            print_message(error.format_message())
            ctx.exit(2)
        except KeyboardInterrupt:
            print_message("interrupted")
            ctx.exit(EXIT_INTERRUPTED)
        except BrokenPipeError:
            raise  # Click exits without a message.
        except OSError as error:
            reason = format_exception_reason(error)
            print_message(f"{error.filename}: {reason}" if error.filename else reason)
            discard_unwritable_output()
        ctx.exit(1)


@click.group(
    cls=_Commands,
    commands=[detect, train, evaluate, export],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="unitbox", message="unitbox %(version)s")
def main() -> None:
    """Find faces in photos and videos, and train, score and export face detectors.

    \b
    Examples:
      unitbox detect                          try it on the bundled sample
      unitbox detect photos/ --draw boxed/    draw a box on every face
      unitbox train finetune --data my-labels/ --out runs/mine
      unitbox eval fddb data/fddb
    """
