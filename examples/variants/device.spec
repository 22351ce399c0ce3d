Name:           compute10.1-%{gpu}
Version:        %{snapshot}
Release:        %{run}
Summary:        The compute library's kernels for %{gpu}
License:        GPL-2.0-or-later
Requires:       compute-host10.1 = %{version}-%{release}

%description
Prebuilt files, found through a macro. A GPU that has none gets a package without files.

%install
mkdir -p %{buildroot}/opt/compute
test ! -d %{stage}/%{gpu} || cp -a %{stage}/%{gpu}/. %{buildroot}/opt/compute

%files
%if %{exists:%{stage}/%{gpu}}
/opt/compute/kernels
%endif
