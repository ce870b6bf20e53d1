#!/bin/sh
# A stand-in for NVIDIA's cuda-checkpoint. It keeps each process's state, and moves its lines in and out of the script
# of the stand-in NVML, whose folder it is in. A file named fail-ACTION, hang-ACTION or fake-ACTION spoils that action.
# With a file named grow, the process takes more GPU memory just before it is locked.
cd "$(dirname "$0")" || exit
action=state
while [ $# -gt 0 ]; do
    case $1 in
    --action) action=$2 && shift ;;
    --pid) pid=$2 && shift ;;
    --timeout) shift ;;
    --get-state) ;;
    *) echo "unknown option $1" >&2 && exit 2 ;;
    esac
    shift
done
state=$(cat "state-$pid" 2>/dev/null || echo running)
[ "$action" = state ] && echo "$state" && exit
echo "$action" >>calls
[ -e "fail-$action" ] && echo "Could not $action on process ID $pid: \"OS call failed\"" >&2 && exit 1
[ -e "hang-$action" ] && echo $$ >hung && exec sleep 600

# The real tool needs a thread of the process to answer, so it would hang on a frozen one.
rm -f "answer-$pid"
kill -USR2 "$pid" || exit
until [ -e "answer-$pid" ]; do sleep 0.01; done

case $state-$action in
running-lock) state=locked && [ -e grow ] && edit="s/^\(process \S* $pid\) [0-9]*/\1 4096/" ;;
locked-checkpoint) state=checkpointed edit="s/^process \(\S* $pid \)/moved \1/" ;;
checkpointed-restore) state=locked edit="s/^moved \(\S* $pid \)/process \1/" ;;
locked-unlock) state=running ;;
*) echo "cannot $action a process that is $state" >&2 && exit 1 ;;
esac
[ -e "fake-$action" ] || sed -i "$edit" script
echo "$state" >"state-$pid"
