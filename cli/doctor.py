"""`gazeops doctor`."""

import typer


def doctor() -> None:
    """Show versions and the kernel that each op takes here, and check each kernel's results."""
    from gazeops import diagnostics

    for name, value in diagnostics.installation().items():
        typer.echo(f"{name:<16}{value}")
    typer.echo()
    findings = diagnostics.examine_ops()
    for finding in findings:
        verdict = f"FAILED ({finding.failure})" if finding.failure else "ok"
        typer.echo(f"{finding.op:<24}{finding.device:<6}{verdict}  {finding.path}")
    if any(finding.failure for finding in findings):
        raise typer.Exit(1)
