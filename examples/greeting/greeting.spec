Name:           greeting
Version:        1.0
Release:        1%{?dist}
Summary:        A greeting in several languages
License:        GPL-2.0-or-later
Source0:        greetings.txt
Source1:        greeting.7
Patch0:         add-czech.patch
BuildArch:      noarch

%description
A greeting in English, as an example of a package with sources, a patch,
subpackages and a manual page.

%package translations
Summary:        The greeting in other languages
Requires:       %{name} = %{version}-%{release}

%description translations
The greeting in Czech, French and German.

%package doc
Summary:        The manual page of greeting

%description doc
The manual page of greeting.

%prep
%setup -q -c -T
cp %{SOURCE0} %{SOURCE1} .
%patch -P 0 -p1

%build
while IFS=: read -r language text; do
    echo "$text" >"$language.txt"
done <greetings.txt

%install
install -D -m 644 -t %{buildroot}%{_datadir}/greeting ??.txt
install -D -m 644 -t %{buildroot}%{_mandir}/man7 greeting.7

%files
%dir %{_datadir}/greeting
%{_datadir}/greeting/en.txt

%files translations
%{_datadir}/greeting/*.txt
%exclude %{_datadir}/greeting/en.txt

%files doc
%{_mandir}/man7/greeting.7.gz

%changelog
* Sat Jan 02 2027 The rpmsmith project - 1.0-1
- First release
