#!/usr/bin/env bash
# Prints the licences and copyright notices that a build has to carry, from the sources of its
# crates on this machine. NOTICES.md explains. It is a shell script since the C library is built
# without Python, and keeps to what macOS's bash 3.2 and Git Bash have.
set -euo pipefail
cd "$(dirname "$0")"

if [ $# -lt 2 ]; then
    echo "usage: ./notices.sh burnish-python|burnish-capi cpu|cuda|vulkan|metal [TARGET...]" >&2
    exit 1
fi
package=$1
features=$package/$2
[ "$2" != cpu ] || features=
shift 2
[ $# -gt 0 ] || set -- "$(rustc --print host-tuple)"

# Each is a line of a name, a version, a licence and a repository.
crates=$(cargo tree --locked --package "$package" --features "$features" "${@/#/--target=}" \
    --edges normal,no-proc-macro --prefix none --format '{p}|{l}|{r}|' |
    sed -n 's/^\([^ ]*\) v\([^ |]*\)\(|.*|\).*/\1|\2\3/p' | sort -u)
folders=$(cargo metadata --locked --format-version 1 --features "$features" \
    "${@/#/--filter-platform=}" | grep -o '"manifest_path":"[^"]*"' |
    sed -e 's/^[^:]*:"//' -e 's|\\\\|/|g' -e 's|/Cargo.toml"$||')

title() {
    printf '\n%s\n%s\n\n' "================================================================" "$1"
}

# Most crates have the same few texts, so each text is printed once.
printed=
show() {
    local sum first
    sum=$(tr -d ' \t\r\n' <"$1" | cksum)
    first=$(sed -n "s/^$sum://p" <<<"$printed")
    if [ -n "$first" ]; then
        printf -- '--- %s: the same text as %s, above\n\n' "$2" "$first"
    else
        printed+=$sum:$2$'\n'
        printf -- '--- %s\n\n%s\n\n' "$2" "$(cat "$1")"
    fi
}

echo "This build of Burnish holds code from the Rust crates below, and from Rust's own library."
echo "The crates are unchanged. The source of each is the crate of that name and version."

while IFS='|' read -r name version licence repository _; do
    # `cargo vendor` leaves the version out of a folder's name unless it has two of them.
    folder=$(grep -m1 "/$name-$version\$" <<<"$folders" || grep -m1 "/$name\$" <<<"$folders") || {
        echo "notices.sh: Cargo lists no folder for $name $version" >&2
        exit 1
    }
    title "$name $version ($licence) $repository"
    files=$(find "$folder" -type f ! -name '*.rs' \( -iname 'licen[cs]e*' -o -iname 'unlicense*' \
        -o -iname 'copying*' -o -iname 'copyright*' -o -iname 'notice*' \) | sort)
    if ! grep -qi '/licen[cs]e[^/]*$' <<<"$files"; then
        authors=$(awk '/^authors = /, /]$/' "$folder/Cargo.toml" |
            sed -n 's/^\(authors = \[\)\{0,1\} *"\([^"<]*[^"< ]\).*/\2/p' | paste -sd, -)
        echo "Its package has no licence file, so the standard text of $licence applies."
        printf 'Its copyright is with its authors: %s\n\n' "${authors:-see its repository}"
    fi
    while IFS= read -r file; do
        [ -z "$file" ] || show "$file" "$name $version, ${file#"$folder"/}"
    done <<<"$files"
done <<<"$crates"

# Rustup installs these files. A distribution's Rust may not.
rust=$(rustc --print sysroot)/share/doc/rust
title "The Rust standard library, from $(rustc --version) (MIT OR Apache-2.0)"
if [ -f "$rust/COPYRIGHT-library.html" ]; then
    sed -e 's/<[^>]*>//g' -e 's/&#60;/</g; s/&#62;/>/g; s/&#34;/"/g' -e "s/&#39;/'/g" \
        -e 's/&#38;/\&/g; s/^[[:space:]]*//' "$rust/COPYRIGHT-library.html" | cat -s
else
    echo "Copyright (c) The Rust Project Developers"
fi

title "Standard texts"
show LICENSE Apache-2.0
for licence in MIT Unicode-3.0 LLVM-exception; do
    [ ! -f "$rust/licenses/$licence.txt" ] || show "$rust/licenses/$licence.txt" $licence
done
