# The season in PCSE's format. The last sample was taken on 13 September, which stands for harvest.
AgroManagement:
- 1994-04-18:
    CropCalendar:
        crop_name: sugarbeet
        variety_name: Beet_start
        crop_start_date: 1994-04-18
        crop_start_type: sowing
        crop_end_date: 1994-09-13
        crop_end_type: harvest
        max_duration: 250
    TimedEvents:
    StateEvents:
