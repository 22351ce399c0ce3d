Name:           compute
Version:        %{snapshot}
Release:        %{run}
Summary:        The compute library for every GPU
License:        GPL-2.0-or-later
Requires:       compute10.1-gfx1010, compute10.1-gfx1100, compute10.1-gfx1103, compute10.1-gfx1201

%description
A package that only pulls in the others.

%files
