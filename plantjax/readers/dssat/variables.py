"""The units of the variables that are measured on crops and soils, after DSSAT 4.8's DATA.CDE.

Codes for which that list gives two units, such as RSAD and SSAD, are left out on purpose. So is
HWUM, which is in g in some files and in mg in others.
"""

from plantjax.readers.unit_lists import UnitList


def _layers(*patterns: str, count: int) -> str:
    return " ".join(p.format(layer) for p in patterns for layer in range(1, count + 1))


VARIABLES = UnitList(
    "DSSAT",
    {
        "kg/ha": (
            # dry mass
            "BWAD CDAD CDWA CHWAD CRAD CRWAD CWAD DWAD EWAD EYWAD FLWAD FWAD GWAD HERB HWAD LDAD "
            "LWAD MOW NWAD OWAD PMWD PWAD PWDD PWTD QDAD QWAD RDAD RSWAD RWAD SDAD SDWAD SHAD "
            "SHWAD SNW0C SNW1C SUAD SUGD SWAD TDRW TDWA TRAD TWAD UWAD VWAD WLVG XWAD "
            "BWAH BWAM CHWA CWAA CWAM EGWA EWAM FHWAH GWAM HWAH HWAM LWAH LWAM PWAM SWAH TWAH TWAM "
            "UWAH VWAM "
            # fresh mass
            "FPWAD MFWAD TOFPW "
            # nitrogen and phosphorus
            "CHNAD CNAD FRNAD GNAD HNAD LNAD NFXC NHTD NIAD NITD NLCC NUAC NUPC QNAD RNAD RSNAD "
            "SDNAD SNAD TNAD TUNA UNAD VNAD PPAD PUPC RTPAD SDPAD SHPAD SLPAD "
            "CNAA CNAM GNAM HNAM SNAM TNAH UNAM VNAM"
        ),
        "t/ha": (
            "AELH BADMD BADMH BBDMD CFAD CFAH CMDMD DDLMD DDTMD FWAH HYAD HYAH LDDMD LGDMD RDMD "
            "SDDMD SGDMD SMDMD SMFMD SMFMH STKH SUCH SUCMD TRSH UYAD UYAH"
        ),
        "g": "ADPWD AFPWD CWPD LWPD OWGD RSPD SDWT SWPD",
        "mg": "GWGD GWGM",
        "m2/m2": "CAID DLAID EAID LAID LAIGD LAIH LAIPD LAISD LAITD LAIX LLAID SAID",
        "-": "HIAD HIAM HIND HIPD PDMCD SUID GLI%D TLI%D L#SD L#S1D LNUM GSTD L#SM L#SX H#UM",
        "%": (
            "CL%D CN%D CS%D FRN%D GL%D GN%D HN%D LF%D LI%D LI%N LN%D QN%D RN%D SH%D SHND SN%D UN%D "
            "VN%D SU%DMD SU%FMD GL%M GN%M HN%M THAM VN%M"
        ),
        "m": "CHTA CHTD CWID RDPD SHTD SHTH",
        "cm": "CHTCM DTWT",
        "mm": "DRNC EOAC EPAC ESAC ETAC IRRC PREC ROFC SWTD SWXD",
        "mm/d": "EOAA EOAD EPAA EPAD ESAA ESAD ETAA ETAD",
        "cm2": "LAFD LALD LAPD",
        "cm2/g": "LAWD SLAD",
        "/m2": "E#AD G#AD H#AD O#AD P#AD S#AD T#AD H#AM T#AM",
        "cm3/cm3": _layers("SW{}D", count=20),
        "cm/cm3": _layers("RL{}D", count=10) + " RL10",
        "mg/kg": _layers("NI{}D", "NH{}D", count=9) + " NI10 NH10",
        "°C": _layers("TS{}D", count=9) + " TS0D TS10",
        "days": "DAP DAS",
    },
)
