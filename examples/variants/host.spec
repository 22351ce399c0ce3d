Name:           compute-host10.1
Version:        %{snapshot}
Release:        %{run}
Summary:        The part of the compute library that runs on the host
License:        GPL-2.0-or-later
AutoReqProv:    no

%description
Prebuilt files, found at the absolute path at which the job that built them left them.

%install
mkdir -p %{buildroot}/opt/compute
cp -a /work/output/stage/host/. %{buildroot}/opt/compute

%files
/opt/compute
