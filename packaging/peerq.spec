# The files come ready from packaging/build. The rpm of CentOS 7 reads no zstd.
%global _binary_payload w6.gzdio
%global _build_id_links none
%global debug_package %{nil}
%global __os_install_post %{nil}
%global runs_this_binary [ -d /run/systemd/system ] && grep -qs '^ExecStart=/usr/bin/peerq ' /etc/systemd/system/peerq.service

Name: peerq
Version: %{peerq_version}
Release: 1
Summary: A batch scheduler for GPU machines, with no master
License: MIT OR Apache-2.0
AutoReqProv: no
Requires: glibc >= %{peerq_glibc}

%description
The package starts nothing. Run "peerq install" to found a cluster, or
"peerq install --join TICKET" to join one.

%install
cp -a %{peerq_root}/. %{buildroot}

%pre -f %{peerq_preinstall}

%post
# An upgrade restarts the daemon. Jobs go on.
if %{runs_this_binary}; then
    systemctl try-restart peerq.service || :
fi

%preun
# Removal takes the unit along, and is refused while jobs run here.
if [ "$1" = 0 ] && %{runs_this_binary}; then
    /usr/bin/peerq uninstall
fi

%files
%defattr(-,root,root,-)
/usr/bin/peerq
/usr/share/bash-completion/completions/peerq
/usr/share/fish/vendor_completions.d/peerq.fish
/usr/share/zsh/site-functions/_peerq
%doc /usr/share/doc/peerq
%doc /usr/share/man/man1/*
