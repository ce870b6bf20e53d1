#!/usr/bin/env bash
# witness LABEL BEATS: the job that every lab runs. It forks nothing, so that dozens can beat on a small host.
# Each job gets a copy with its label here.
script=@LABEL@
exec 3>>"runs/$1.$PEERQ_TASK_ID.$EPOCHREALTIME.$$" 4<>silence || exit
gpus=
for device in "../$HOSTNAME"/gpu*; do
    [[ -r $device ]] && gpus+=" ${device##*gpu}"
done
echo "$EPOCHREALTIME $1 $script $WITNESS_LABEL $PEERQ_JOB_ID $PEERQ_TASK_ID $PEERQ_ATTEMPT $HOSTNAME$gpus" >&3
for ((beat = 0; beat < $2; beat++)); do
    [[ -e finish.$1 ]] && break
    read -r -t 0.1 -u 4
    echo "$EPOCHREALTIME" >&3
done
echo "$EPOCHREALTIME done" >&3
