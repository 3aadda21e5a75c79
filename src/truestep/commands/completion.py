"""Tab completion in bash. Hydra answers the queries, but its script knows no subcommands."""

from truestep.config.compose import Composer
from truestep.errors import UsageError
from truestep.utils.console import say

COMMANDS = "truestep python python3 train.sh"
INSTALL = r"""
_truestep_complete() {
    local line=${COMP_LINE:0:COMP_POINT} words start choices
    read -ra words <<< "$line"
    case "${words[0]##*/} ${words[1]}" in
        "truestep train" | "truestep doctor" | "truestep lr-find") start=("${words[0]}" train) ;;
        python*train.py) grep -qs truestep "${words[1]}" && start=("${words[@]:0:2}") ;;
        train.sh*) grep -qs TRUESTEP "${words[0]}" && start=("${words[0]}") ;;
    esac
    local word=${line##* } rest=${words[*]:${#start[@]}}
    [[ -n $start && ( -z $word || -n $rest ) && $word != -* ]] || return 0
    [[ -n $word ]] || rest+=" "
    choices=$(COMP_LINE="truestep $rest" "${start[@]}" -sc query=bash 2> /dev/null)
    read -ra COMPREPLY <<< "$choices"
    # Where bash breaks words at =, it replaces only what follows.
    [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ -z $choices ]] || compopt -o nospace 2> /dev/null
    return 0
}
complete -o default -F _truestep_complete"""


def complete(composer: Composer, overrides: list[str]) -> None:
    if overrides == ["install=bash"]:
        say(f"{INSTALL} {COMMANDS}")
    elif overrides == ["uninstall=bash"]:
        say(f"complete -r {COMMANDS}; unset -f _truestep_complete")
    elif overrides == ["query=bash"]:
        composer.hydra.shell_completion(composer.config_name, overrides)
    else:
        raise UsageError("--shell-completion takes install=bash or uninstall=bash.")
