# Run a user's shell script so that it changes nothing, and note each launcher that it starts.
#
# Before each command, a trap makes the program's name a function, which holds over the program
# wherever that is. Programs that only read are then run, and the others do nothing. What is
# redirected into a file goes to the same path under $__scratch/files.

__word='^[[:blank:]]*(("([^"\\]|\\.)*"|'\''[^'\'']*'\''|\\.|\$\(([^()]|\([^()]*\))*\)|\$\{[^}]*\}|`[^`]*`|[^[:space:]"'\''\\`])+)'
__end_of_a_group='((^|;)[[:space:]]*(\}|\)|done|fi|esac)|(^|&&|;)[[:space:]]*\(.*\))'
__into_a_file='[[:space:]]*([0-9]?(>&[0-9]|[<>][[:space:]]*[^[:space:]]+)[[:space:]]+)*[0-9&]?>>?[[:space:]]*([^&>/[:space:]]|/[^d]|/d[^e])'
__launchers='^(python[0-9.]*|torchrun|deepspeed|accelerate|trl|llamafactory-cli|lmf|swift|megatron)$'
__shells='^(bash|sh|sbatch)$'
__starters='^(env|nohup|time|timeout|nice|numactl|taskset|stdbuf|setsid|sudo|srun|mpirun|mpiexec|nsys|uv|conda|singularity|apptainer|docker)$'
__readers='^(awk|base64|basename|bc|cat|cut|date|dirname|expr|getconf|getopt|grep|head|hostname|id|jq|ls|md5sum|nproc|paste|printenv|readlink|realpath|rev|seq|stat|tail|tr|uname|wc|which|whoami)$'
__max_launches=16

# It looks in a subshell, to leave BASH_REMATCH alone. `! :` skips a command, even under `set -e`.
__trap='[[ ${BASH_SOURCE[0]-} == "$__dry_run" ]] ||
    eval "__shell=$BASHPID; $(__look "$BASH_COMMAND" "$@")" || ! :'

# Prints the code to run before a command, which fails if it has run in the command's place.
__look() {
    set +eux
    local __rest=$1 __each __program __is_target __writes __instead
    shift
    [[ $__rest =~ ^(__|\[\[|\(\(|for\ |case\ |select\ ) ]] && return
    while [[ $__rest =~ $__word ]]; do
        __each=${BASH_REMATCH[1]} __rest=${__rest:${#BASH_REMATCH[0]}}
        if [[ $__is_target ]]; then
            __is_target=''
            [[ $__each == /dev/* || $__each == '>('* || $__each == *__in_scratch* ]] ||
                __each="\"\$(__in_scratch $__each)\"" __writes=1
        elif [[ $__each =~ ^([0-9]*|\&)(\>|\>\>|\>\||\>\&|\<\>)$ ]]; then
            __is_target=1
        elif [[ $__each =~ ^[A-Za-z_][A-Za-z0-9_]*\+?=\( ]]; then
            return # an array
        elif [[ ! $__program && ! $__each =~ ^([A-Za-z_][A-Za-z0-9_]*(\[.*\])?\+?=|[0-9]*[\<\>]) ]]; then
            __program=$(__expanded "$__each" "$@")
            if [[ $__program =~ ^(source|\.|eval)$ && $__rest =~ $__word ]]; then
                __before_reading "$__program" "$(__expanded "${BASH_REMATCH[1]}" "$@")" || return 0
            fi
        fi
        __instead+=" $__each"
    done
    case $(builtin type -t -- "$__program"):$__program in
    : | alias:* | builtin:* | function:* | keyword:*) ;;
    file:*[![:alnum:]_./+@:-]*) __refuse "check cannot stand in for $__program: its path has unusual characters" ;;
    :*[![:alnum:]_./+@:-]*) ;;
    *) printf '__stand_in_for %s\n' "$__program" ;;
    esac
    [[ $__writes ]] && printf '(trap "$__trap" DEBUG; eval %q); ! :' "$__instead$__rest"
}

__stand_in_for() { eval "function $1 { __forked=\$((BASHPID != __shell)) __start $1 \"\$@\"; }"; }

__expanded() {
    local __text=$1
    shift
    trap "$__trap" DEBUG
    eval "__first $__text"
}

__first() { printf %s "${1-}"; }

# A cluster's own set-up may not be on this machine, and is then skipped.
__before_reading() {
    if [[ $1 == eval ]]; then
        __require_plain "the text for eval" <<<"$2"
    elif [[ -f $2 ]]; then
        __require_plain "$2" <"$2"
    elif [[ $2 == /* && ! -e $2 ]]; then
        printf '! :'
        return 1
    fi
}

__refuse() {
    printf '%s\n' "$*" >|"$__scratch/refusal"
    builtin kill -KILL 0
}

__in_scratch() {
    case $1 in /dev/* | /proc/self/*) printf %s "$1" && return ;; esac
    set -- "$__scratch/files$(builtin command -p realpath -m -- "$1")"
    builtin command -p mkdir -p -- "${1%/*}"
    printf %s "$1"
}

# The trap cannot see the redirection of a group of commands.
__require_plain() {
    local line number=0 pattern="^[^#]*$__end_of_a_group$__into_a_file"
    while IFS='' read -r line || [[ $line ]]; do
        ((number += 1))
        if [[ $line == *$'\r' ]]; then
            __refuse "$1 has Windows line endings, which bash cannot run. Convert it with dos2unix"
        elif [[ $line =~ $pattern ]]; then
            __refuse "line $number of $1 redirects a group of commands into a file, and check cannot" \
                "keep that from your files. Redirect each command, or check the launcher's command"
        fi
    done
}

# In a subshell, in the place of a program.
__start() (
    set +eux
    IFS=' ' name=${1##*/} starter=''
    while [[ $name =~ $__starters ]]; do
        [[ $name == srun || $name == mpi* ]] && starter=$name
        while shift && name=${1##*/} && (($#)); do
            [[ $1 =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] && export "$1" && continue
            [[ $name =~ $__launchers || $name =~ $__shells || $name =~ $__starters ]] && break
            __is_a_shell_script "$1" && break
        done
    done
    if [[ $name == python* && $2 =~ ^(-c|-|)$ ]]; then
        builtin command "$__python" -m mcore_gradfix.check.scripts.inline "${@:2}"
    elif [[ $name =~ $__launchers ]]; then
        __note $starter "$name" "${@:2}"
        __drain
    elif [[ $name =~ $__shells ]]; then
        shift
        __in_a_shell "$@"
    elif [[ $name =~ $__readers ]] || __only_reads "$name" "${@:2}"; then
        builtin command "$@"
    elif [[ $name == scontrol ]]; then
        echo localhost
    elif [[ $name == tee ]]; then
        builtin command -p cat
    elif __is_a_shell_script "$1"; then
        __in_a_shell "$@"
    else
        __drain
    fi
)

# What writes into a pipe dies if the reader has left. The bound is for /dev/urandom and the like.
__drain() {
    [[ $__forked != 1 || ! -p /dev/stdin ]] || builtin command -p head -c 16777216 >/dev/null
}

__is_a_shell_script() {
    local first
    [[ $1 == *.sh ]] || { [[ -f $1 ]] && read -r -n 200 first <"$1" && [[ $first =~ ^#!.*[/\ ](ba)?sh ]]; }
}

__only_reads() {
    case $1 in
    sed) [[ ! " $* " =~ \ (-[a-zA-Z]*i|--in-place) ]] ;;
    sort) [[ ! " $* " =~ \ (-[a-zA-Z]*o|--output) ]] ;;
    find) [[ ! " $* " =~ \ -(delete|exec|ok|fprint|fls) ]] ;;
    git) [[ " $* " =~ \ (rev-parse|describe)\  ]] ;;
    nvidia-smi) [[ $2 =~ ^(-L|--list-gpus|--query-gpu) ]] ;;
    xargs | uniq) (($# == 1)) ;;
    *) false ;;
    esac
}

__note() {
    local number=0 variable
    while [[ -e $__scratch/launches/$number ]]; do ((number += 1)); done
    {
        printf '%s\0' "$PWD" $# "$@"
        builtin command -p env -0
    } >|"$__scratch/launches/$number"
    ((number < __max_launches)) || builtin kill -KILL 0 # it restarts the job for ever
}

__in_a_shell() {
    local text
    while [[ $1 == [-+]* ]]; do
        if [[ $1 =~ ^-[a-z]*c$ ]]; then
            __require_plain "the command" <<<"$2"
            __bash 'eval "$__text"' "$2" "${3-bash}" "${@:4}"
            return
        fi
        [[ $1 == *o ]] && shift
        shift
    done
    if (($# == 0)); then
        IFS='' read -r -d '' text
        __as_under_slurm <<<"$text"
        __require_plain "the batch job" <<<"$text"
        __bash 'eval "$__text"' "$text" bash
    elif [[ -f $1 ]]; then
        __as_under_slurm <"$1"
        __require_plain "$1" <"$1"
        __bash '. "$__text"' "$(builtin command -p realpath -s -- "$1")" "$@"
    else
        echo "there is no script $1" >&2
        return 127
    fi
}

__bash() {
    export __text=$2
    builtin command "$BASH" --norc -c ". \"\$__dry_run\"; __watch; $1" "${@:3}"
}

# As the first task of the job that the script's header asks for.
__as_under_slurm() {
    local line
    while read -r line; do
        [[ $line =~ ^#SBATCH\ +(--nodes[=\ ]|-N\ *)([0-9]+) ]] || continue
        export SLURM_NNODES=${BASH_REMATCH[2]} SLURM_JOB_NUM_NODES=${BASH_REMATCH[2]}
        export SLURM_{JOB_ID,NODEID,PROCID,LOCALID}=0 SLURM_{,JOB_}NODELIST=localhost
        export SLURM_SUBMIT_DIR=$PWD
    done
}

__watch() {
    shopt -s extdebug
    trap "$__trap" DEBUG
}

exec() { (($# == 0)) || { __start "$@"; exit; }; }
command() { if [[ $1 == -[vV] ]]; then builtin command "$@"; else __start "$@"; fi; }
kill() { :; }
