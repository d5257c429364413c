#!/bin/sh
# Follows docs/install.md on a real systemd, and checks each promise of the unit.
# Run it as root on a throwaway machine that has kernq in /opt/kernq: it changes /etc and /var.
set -eux
here=$(dirname "$(readlink -f "$0")")
deploy=$here/../../deploy
config=/etc/kernq/kernqd.toml
PATH=/opt/kernq/bin:$PATH
cd /

show() { systemctl show kernqd --value --property "$1"; }
as() { who=$1 && shift && setpriv --reuid "$who" --regid "$who" --init-groups env HOME=/ "$@"; }
logged() { timeout 60 sh -c "until journalctl -u kernqd | grep -q '$1'; do sleep 1; done"; }
job() { as alice "$@" python - <"$here/job.py"; }

test ! -e $config
install -D -m 644 "$deploy/kernq.sysusers" /etc/sysusers.d/kernq.conf
install -D -m 644 "$deploy/kernqd.toml" $config
install -D -m 644 "$deploy/kernqd.service" /etc/systemd/system/kernqd.service
systemd-sysusers
systemd-sysusers --inline 'u alice 4000'
kernqd certificate --out /etc/kernq >>$config
chown kernq /etc/kernq/kernqd.key
sed -i 's/^listen = \[/&"127.0.0.1:7311", /' $config
printf '%s\n' "${MORE_SETTINGS:-}" >>$config
systemctl daemon-reload

: It is ready, and its children have cgroups of their own.
systemctl start kernqd
show StatusText | grep Serving
pinged=$(show WatchdogTimestampMonotonic) daemon=$(show MainPID)
grep '/kernqd.service/daemon$' "/proc/$daemon/cgroup"
grep . "/sys/fs/cgroup$(show ControlGroup)"/child-*/cgroup.procs

: A Unix user needs no token. A user whom root adds can come in at once, over TLS.
job env
logged alice@local
token=$(kernqd user add bob --config $config)
job env KERNQ_ADDRESS=127.0.0.1:7311 KERNQ_TOKEN="$token" KERNQ_CERTIFICATE=/etc/kernq/kernqd.crt
logged '"user": "bob"'

: It reloads, and it has pinged the watchdog all along.
systemctl reload kernqd
logged '"reloaded"'
test "$(show WatchdogTimestampMonotonic)" -gt "$pinged"
test "$(show MainPID) $(show NRestarts)" = "$daemon 0"

: It stops cleanly.
systemctl stop kernqd
test "$(show Result)" = success
test -z "$(find /proc -maxdepth 1 -user kernq)"

: A bad config is named, and is not tried again.
echo 'slice_second = 1' >>$config
if systemctl start kernqd; then exit 1; fi
logged 'Did you mean slice_seconds'
sleep 5
test "$(show ActiveState) $(show ExecMainStatus) $(show NRestarts)" = "failed 78 0"
sed -i '$d' $config

as kernq kernqd doctor --config $config
echo "All is well."
