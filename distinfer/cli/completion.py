"""Completion scripts, written from the parser. Whatever is no command or flag completes as a path."""

import shlex

from distinfer.cli.parser import Parser


def script(parser: Parser, shell: str) -> str:
    if shell == "fish":
        return _fish(parser)
    return ("autoload -U +X bashcompinit && bashcompinit\n" if shell == "zsh" else "") + _bash(parser)


def _bash(parser: Parser) -> str:
    cases = "".join(
        f"        {name}) flags='{' '.join(command.flags)}' choices='{' '.join(command.words)}' ;;\n"
        for name, command in parser.commands.items()
    )
    return f"""_distinfer() {{
    local typed=${{COMP_WORDS[COMP_CWORD]}} flags='{" ".join(parser.flags)}' choices='{" ".join(parser.commands)}'
    [[ $COMP_CWORD -gt 1 ]] && case ${{COMP_WORDS[1]}} in
{cases}    esac
    [[ $typed == -* ]] && choices="--help $flags"
    COMPREPLY=($(compgen -W "$choices" -- "$typed"))
}}
complete -o default -F _distinfer distinfer"""


def _fish(parser: Parser) -> str:
    lines = []
    for name, command in parser.commands.items():
        inside = f"-n '__fish_seen_subcommand_from {name}'"
        lines.append(f"-f -n __fish_use_subcommand -a {name} -d {shlex.quote(str(command.description))}")
        lines += [f"{inside} -l {flag[2:]} -d {shlex.quote(purpose)}" for flag, purpose in command.flags.items()]
        lines += [f"{inside} -f -a '{' '.join(command.words)}'"] if command.words else []
    return "\n".join(f"complete -c distinfer {line}" for line in lines)
